"""The `minipaged` command. Commands import torch only when they run, so `--help` is instant."""

import atexit
import gc
import os
import sys

import typer

from minipaged.cli import bench, course, demo, generate, plan, serve, trace, verify
from minipaged.cli.console import prepare_console

app = typer.Typer(
    help="A compact LLM serving engine built on PagedAttention.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    demo.demo,
    generate.generate,
    generate.chat,
    serve.serve,
    trace.trace,
    verify.verify,
    plan.plan,
    bench.bench,
    course.lessons,
    course.ladder,
    course.check,
):
    app.command()(command)


def main() -> None:
    prepare_console()
    atexit.register(_skip_last_collection)
    try:
        app(prog_name="minipaged")
    except (ValueError, OSError, MemoryError) as error:
        if os.environ.get("MINIPAGED_TRACEBACK"):
            raise
        print(f"error: {str(error) or type(error).__name__}", file=sys.stderr)
        sys.exit(2)


def _skip_last_collection() -> None:
    """Python would spend over a second taking torch and Transformers apart, only to exit."""
    if "triton" not in sys.modules:  # its bindings would report what is left as leaks
        gc.freeze()
