import http.server
import socket
import threading

import pytest
from huggingface_hub import constants, hf_api

from support.hub import FIRST, SECOND, Handler


@pytest.fixture
def use_endpoint(monkeypatch, tmp_path):
    """The client reads its variables when it is imported. The cache starts empty."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)

    def use(url):
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(hf_api.api, "endpoint", url)

    return use


@pytest.fixture
def hub(use_endpoint, tiny_folder):
    files = {path.name: path.read_bytes() for path in tiny_folder.iterdir()}
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files = {FIRST: files, SECOND: files | {"model.safetensors": b"newer"}}
        server.branches = {"main": FIRST, "next": SECOND}
        server.asked_for, server.is_gated = set(), False
        server.sends_ranges, server.bytes_in_ranges = True, 0
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        use_endpoint(server.url)
        yield server
        server.shutdown()


@pytest.fixture
def dead_endpoint():
    with socket.socket() as ours:  # bound but not listening, so connections are refused
        ours.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{ours.getsockname()[1]}"
