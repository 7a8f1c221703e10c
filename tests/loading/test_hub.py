"""Models by name: from a hub on loopback that is well, moving, refusing or gone."""

import hashlib
import http.server
import json
import socket
import threading
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants, hf_api, hf_hub_download, scan_cache_dir

from minipaged import LLM
from minipaged.config import DEFAULT_MODEL
from minipaged.loading.pretrained import Pretrained
from minipaged.loading.source import Source
from support.harness import generate, greedy, harsh_llm, run_python

NAME = "someone/tiny"
FIRST, SECOND = "a" * 40, "b" * 40


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        match urlsplit(self.path).path.replace(f"/{NAME}", "/NAME").split("/")[1:]:
            case ["api", "models", "NAME"]:
                self.describe(hub.branches["main"])
            case ["api", "models", "NAME", "revision", branch] if branch in hub.branches:
                self.describe(hub.branches[branch])
            case ["api", "models", "NAME", "revision", _]:
                self.refuse(404, "RevisionNotFound")
            case ["NAME", "resolve", _, _] if hub.is_gated:
                self.refuse(401, "GatedRepo")
            case ["NAME", "resolve", revision, filename]:
                commit = hub.branches.get(revision, revision)
                hub.asked_for.add(filename)
                self.answer(hub.files[commit][filename], {"X-Repo-Commit": commit})
            case _:
                self.refuse(401, "RepoNotFound")

    do_HEAD = do_GET

    def describe(self, commit):
        files = [{"rfilename": name} for name in self.server.files[commit]]
        self.answer(json.dumps({"id": NAME, "sha": commit, "siblings": files}).encode())

    def refuse(self, status, code):
        self.answer(b"", {"X-Error-Code": code}, status)

    def answer(self, body, headers=None, status=200):
        self.send_response(status)
        about = {"Content-Length": len(body), "ETag": hashlib.sha256(body).hexdigest()}
        for name, value in (about | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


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


def test_all_files_come_from_the_commit_that_was_opened(hub):
    source = Source(NAME, None, False)
    hub.branches["main"] = SECOND
    assert source.file("model.safetensors").read_bytes() == hub.files[FIRST]["model.safetensors"]
    assert source.options["revision"] == FIRST
    assert Source(NAME, None, False).file("model.safetensors").read_bytes() == b"newer"


def test_only_what_is_needed_is_asked_for(hub):
    hub.files[FIRST] |= {"pytorch_model.bin": b"", "README.md": b""}
    Pretrained.open(NAME, None, False)
    assert hub.asked_for == {"config.json", "generation_config.json"}
    harsh_llm(NAME, skip_tokenizer_init=True)
    assert hub.asked_for == {"config.json", "generation_config.json", "model.safetensors"}


@pytest.mark.parametrize("revision", [None, "next"])
@pytest.mark.parametrize("only", ["config.json", "adapter_config.json", "tokenizer_config.json"])
def test_what_was_downloaded_is_found_offline(hub, use_endpoint, dead_endpoint, only, revision):
    for commit in hub.files:
        hub.files[commit] = {only: b"{}", "wanted": commit.encode(), "unwanted": b""}
    path = Source(NAME, revision, False).file("wanted")
    assert path.read_text() == hub.branches[revision or "main"]
    use_endpoint(dead_endpoint)
    source = Source(NAME, revision, False)
    assert source.file("wanted").samefile(path) and source.file("absent") is None
    assert source.options["local_files_only"]
    with pytest.raises(ValueError, match="unwanted is missing"):
        source.file("unwanted")


@pytest.mark.parametrize(
    "missing",
    [
        "generation_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "chat_template.jinja",
        "model.safetensors",
    ],
)
def test_a_half_downloaded_model_offline(hub, use_endpoint, dead_endpoint, missing):
    source = Source(NAME, None, False)
    for name in hub.files[FIRST].keys() - {missing}:
        source.file(name)
    assert not scan_cache_dir(constants.HF_HUB_CACHE).warnings  # at our list of its files
    use_endpoint(dead_endpoint)
    with pytest.raises(ValueError, match=f"{missing} is missing, and Hugging Face cannot be reac"):
        harsh_llm(NAME)


@pytest.mark.parametrize("options", [{}, {"skip_tokenizer_init": True}], ids=str)
def test_a_model_that_another_program_half_downloaded(hub, use_endpoint, dead_endpoint, options):
    hf_hub_download(NAME, "config.json")
    use_endpoint(dead_endpoint)
    with pytest.raises(ValueError, match="partly downloaded, and Hugging Face cannot be reached"):
        harsh_llm(NAME, **options)


def test_two_checkpoints_are_refused_before_either_is_downloaded(hub):
    index = json.dumps({"weight_map": {"lm_head.weight": "shard.safetensors"}}).encode()
    hub.files[FIRST] |= {"model.safetensors.index.json": index, "shard.safetensors": b""}
    with pytest.raises(ValueError, match=r"two checkpoints.*hf download"):
        harsh_llm(NAME, skip_tokenizer_init=True)
    assert not hub.asked_for & {"model.safetensors", "shard.safetensors"}


def test_a_gated_model_is_refused_unless_it_was_downloaded(hub):
    hub.is_gated = True
    with pytest.raises(ValueError, match=r"it is gated.*hf auth login"):
        LLM(NAME)
    hub.is_gated = False
    path = Source(NAME, None, False).file("model.safetensors")
    hub.is_gated, hub.branches["main"] = True, SECOND
    hub.files[SECOND] |= {"chat_template.json": b""}
    source = Source(NAME, None, False)
    assert source.file("model.safetensors") == path and source.file("chat_template.json") is None


def test_an_unknown_name_or_revision(hub, tmp_path):
    with pytest.raises(ValueError, match=r"'nobody/nothing'.*Check the spelling"):
        LLM("nobody/nothing")
    with pytest.raises(ValueError, match="has no revision 'old'"):
        LLM(NAME, revision="old")
    with pytest.raises(ValueError, match="neither a folder nor"):
        LLM(tmp_path / "no" / "such" / "folder")


def test_a_hub_that_never_answers(use_endpoint, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        use_endpoint(f"http://127.0.0.1:{silent.getsockname()[1]}")
        with pytest.raises(ValueError, match=r"cannot be reached .*timed out"):
            LLM(NAME)


def test_with_no_network_the_command_says_so_in_one_line(dead_endpoint, tmp_path):
    command = ["-m", "minipaged", "generate", "hi", "--model", NAME]
    run = run_python(*command, HF_ENDPOINT=dead_endpoint, HF_HOME=str(tmp_path), HF_HUB_OFFLINE="0")
    (message,) = run.stderr.splitlines()
    assert run.returncode == 2 and "cannot be reached" in message


@pytest.mark.hub
def test_what_we_downloaded_ourselves_is_found_offline(use_endpoint, dead_endpoint, tmp_path):
    online = Source(DEFAULT_MODEL, None, False).file("generation_config.json")
    assert online.is_relative_to(tmp_path)
    use_endpoint(dead_endpoint)
    source = Source(DEFAULT_MODEL, None, False)
    assert source.is_offline and source.file("generation_config.json") == online


@pytest.mark.hub
@pytest.mark.parametrize(
    "name", ["distilbert/distilgpt2", pytest.param(DEFAULT_MODEL, marks=pytest.mark.exhaustive)]
)
def test_a_cached_model_loads_with_no_network(dead_endpoint, name):
    expected = generate(harsh_llm(name), "Paging is", greedy(4)).text
    command = ["-m", "minipaged", "generate", "Paging is", "--max-tokens", "4", "--device", "cpu"]
    run = run_python(*command, "--model", name, HF_ENDPOINT=dead_endpoint)
    assert run.stdout == f"Paging is{expected}\n", run.stderr
    assert "Retrying" not in run.stderr
