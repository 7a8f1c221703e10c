"""`minipaged trace`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from minipaged.cli.generate import MaxTokens, load
from minipaged.cli.options import Model, engine_flags, sampling_flags
from minipaged.config import DEFAULT_MODEL
from minipaged.trace import record


@engine_flags("seed")  # --seed is the sampling flag
@sampling_flags
def trace(
    prompts: Annotated[list[str], typer.Argument(help="The prompts to run together.")],
    output: Annotated[Path, typer.Option("--output", "-o", dir_okay=False)] = Path("run.html"),
    model: Model = DEFAULT_MODEL,
    max_tokens: MaxTokens = 12,
    *,
    sampling: dict[str, Any],
    engine: dict[str, Any],
) -> None:
    """Record a run as a web page to step through. Blocks hold 4 tokens unless you say otherwise."""
    if not output.parent.is_dir():
        raise ValueError(f"Cannot write {output}: there is no folder {output.parent}.")
    llm, params = load(model, {"block_size": 4} | engine, sampling | {"max_tokens": max_tokens})
    with record(llm) as recording:
        llm.generate(prompts, params, use_tqdm=False)
    recording.save(output)
    print(f"Wrote {len(recording.frames)} steps to {output}. Open it in a browser.")
