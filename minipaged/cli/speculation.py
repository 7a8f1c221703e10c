"""The three flags that make a `speculative_config`, and the default of `serve` and `chat`."""

import json
import warnings
from typing import Any

from minipaged import checks
from minipaged.config import EngineConfig

NGRAM = {"method": "ngram"}
FLAGS: dict[str, tuple[Any, str]] = {
    "speculation": (
        bool,
        "Guess tokens from the context. Default: on for serve and chat on a CPU.",
    ),
    "draft_model": (str, "A small model of the same family, to guess tokens with."),
    "speculative_config": (str, """JSON, such as '{"method": "ngram"}'."""),
}


def read_flags(given: dict[str, Any]) -> dict[str, Any]:
    """From engine flags to options of `LLM`. `--no-speculation` gives a config of None."""
    options = dict(given)
    is_on, model, text = (options.pop(name, None) for name in FLAGS)
    if model is None and text is None:
        if is_on is not None:
            options["speculative_config"] = NGRAM if is_on else None
        return options
    if is_on is False:
        raise ValueError("--no-speculation cannot go with --draft-model or --speculative-config.")
    with checks.explain_failure("--speculative-config is not JSON"):
        fields = {} if text is None else json.loads(text)
    if not isinstance(fields, dict):
        checks.reject("--speculative-config", "a JSON object", fields)
    if model is not None and fields.setdefault("model", model) != model:
        raise ValueError("--draft-model and --speculative-config name different models.")
    return options | {"speculative_config": fields}


def with_default_speculation(model: str, options: dict[str, Any]) -> dict[str, Any]:
    """N-gram lookup, wherever logits do not depend on the batch, so that no token can change."""
    config = EngineConfig(**options)
    if "speculative_config" in options or config.tensor_parallel_size > 1:
        return options
    from minipaged.runner.devices import FallbackWarning, choose_device, uses_cpu_kernels

    with warnings.catch_warnings(action="ignore", category=FallbackWarning):  # the engine warns
        if not uses_cpu_kernels(config, choose_device(config)):
            return options
    from minipaged.loading.pretrained import Pretrained

    description = Pretrained.open(
        model, config.revision, config.trust_remote_code, config.model_impl
    )
    return options | {"speculative_config": NGRAM} if description.definition else options
