"""Opening a model may ask the hub, and trying a GPU may warn, so a command does each once."""

from unittest import mock

import pytest
from typer.testing import CliRunner

from minipaged.cli import app
from minipaged.loading import pretrained
from minipaged.runner import devices


@pytest.mark.parametrize("command", [["chat", "--model"], ["serve", "--port", "0"]], ids=str)
def test_a_command_that_speculates_by_default_opens_its_model_once(
    command, tiny_folder, monkeypatch
):
    find_layout = mock.Mock(wraps=pretrained.find_layout)
    monkeypatch.setattr(pretrained, "find_layout", find_layout)
    monkeypatch.setattr(devices, "_gpu_works", gpu_works := mock.Mock(return_value=False))
    monkeypatch.setattr("minipaged.cli.serve.start_server_log", mock.Mock())
    monkeypatch.setattr("minipaged.serve.server.serve_until_stopped", mock.Mock())
    arguments = [*command, str(tiny_folder), "--num-blocks", "128"]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert (result.exit_code, find_layout.call_count, gpu_works.call_count) == (0, 1, 1)
