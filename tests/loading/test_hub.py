"""Models by name: from a hub on loopback that is well, moving, refusing or gone."""

import json
import socket

import pytest
from huggingface_hub import constants, hf_hub_download, scan_cache_dir

from minipaged import LLM
from minipaged.config import DEFAULT_MODEL
from minipaged.loading.pretrained import Pretrained
from minipaged.loading.source import Source
from support.harness import generate, greedy, harsh_llm, run_python
from support.hub import FIRST, NAME, SECOND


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
