"""The real server, inside a lesson's own process."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from minipaged.learn.lab.decoder import Decoder


@contextmanager
def local_server(model: Decoder, **options: Any) -> Iterator[str]:
    """Yields its URL, on loopback. The options are those of `AsyncLLM`."""
    from minipaged.api.async_llm import AsyncLLM
    from minipaged.serve.app import make_app  # late, as only this needs the `serve` extra
    from minipaged.serve.intake import Intake
    from minipaged.serve.server import serving_in_background

    with closing(AsyncLLM(model.hf, tokenizer=model.tokenizer, device="cpu", **options)) as llm:
        intake = Intake(llm.validator, [model.hf.name_or_path or "model"], None)
        with serving_in_background(make_app(llm, intake)) as url:
            yield url
