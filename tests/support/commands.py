"""The `minipaged` command, run in this process. Starting Python and torch takes seconds."""

from typer.testing import CliRunner

from minipaged.cli import app


def invoke(*arguments, stdin=None):
    """Where the real command prints an error and exits with 2, this raises it."""
    return CliRunner().invoke(app, list(map(str, arguments)), stdin, catch_exceptions=False)
