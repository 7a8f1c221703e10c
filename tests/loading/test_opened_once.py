"""Opening a model's description may ask the hub, so a command does it once."""

from unittest import mock

import pytest
from typer.testing import CliRunner

from minipaged.cli import app
from minipaged.loading import pretrained


@pytest.mark.parametrize("command", [["chat", "--model"], ["serve", "--port", "0"]], ids=str)
def test_a_command_that_speculates_by_default_opens_its_model_once(
    command, tiny_folder, monkeypatch
):
    find_layout = mock.Mock(wraps=pretrained.find_layout)
    monkeypatch.setattr(pretrained, "find_layout", find_layout)
    monkeypatch.setattr("minipaged.cli.serve.start_server_log", mock.Mock())
    monkeypatch.setattr("minipaged.serve.server.serve_until_stopped", mock.Mock())
    arguments = [*command, str(tiny_folder), "--device", "cpu", "--num-blocks", "128"]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert (result.exit_code, find_layout.call_count) == (0, 1)
