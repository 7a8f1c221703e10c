"""Naming a GGUF model: a path, a folder, or a repository and a tag."""

import pytest
from huggingface_hub import constants, scan_cache_dir

from minipaged.batch.fingerprint import ModelFiles
from minipaged.loading.gguf import remote
from minipaged.loading.gguf.names import locate, split_tag
from minipaged.loading.pretrained import Pretrained
from support.commands import invoke
from support.gguf_files import blocky_model, from_model
from support.harness import generate, greedy, harsh_llm
from support.hub import FIRST, NAME, SECOND

PUBLISHED = [
    "m-Q4_K.gguf",
    "m-Q4_K_M.gguf",
    "m.q4_0.GGUF",
    "m-Q4_0_4_8.gguf",
    "m-BF16.gguf",
    "m_f16.gguf",
    "mmproj-m-F16.gguf",
    "mmproj-F32.gguf",
    *(f"{kind}-m-Q8_0.gguf" for kind in ("mtp", "dflash", "dspark", "eagle3")),
    "m-Q5_K_M.gguf",
    "m-UD-Q5_K_M.gguf",
    "Q8_0/m-00001-of-00002.gguf",
    "Q8_0/m-00002-of-00002.gguf",
]


@pytest.fixture(scope="module")
def file():
    return from_model(blocky_model("llama")).quantize("Q8_0")


@pytest.fixture
def gguf_hub(hub, file, tmp_path):
    """With no config.json. The branch `next` has another context length."""
    file.write(tmp_path / "saved" / "m-Q8_0.gguf", split_max_tensors=11)
    hub.files[FIRST] = {f"Q8_0/{p.name}": p.read_bytes() for p in (tmp_path / "saved").iterdir()}
    other = from_model(blocky_model("llama", max_position_embeddings=99))
    hub.files[SECOND] = {"m-Q8_0.gguf": other.write(tmp_path / "other.gguf").read_bytes()}
    return hub


def answer(model, **options):
    llm = harsh_llm(model, attention_backend="reference", **options)
    return generate(llm, "Hello", greedy(4)).token_ids


def test_paths(file, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for name in ("a.gguf", "b [1] é.GGUF", "sha256-0123", "only/m.gguf", "only/mmproj-m.gguf"):
        file.write(tmp_path / name)
    (tmp_path / "only" / "config.json").write_text('{"model_type": "gpt2"}')
    for given in ("a.gguf", "~/a.gguf", tmp_path / "b [1] é.GGUF", "sha256-0123", "only", "only:m"):
        assert Pretrained.open(given, None, False).is_quantized
    with pytest.raises(ValueError, match=r"several GGUF models: a\.gguf, b .*:a\.gguf'"):
        Pretrained.open(tmp_path, None, False)
    with pytest.raises(ValueError, match=r"no file 'someone/model\.gguf'.*owner/repo:Q4_K_M"):
        Pretrained.open("someone/model.gguf", None, False)


@pytest.mark.parametrize("name", [r"C:\models\m.gguf", "C:/models/m.gguf", "C:m.gguf", r"\\?\C:\m"])
def test_a_drive_is_no_repository(name):
    assert split_tag(name) == (name, None)
    assert split_tag(f"{name}:Q8_0") == (name, "Q8_0")


@pytest.mark.posix
def test_a_colon_in_a_path(file, tmp_path):
    assert Pretrained.open(file.write(tmp_path / "m:8b.gguf"), None, False).is_quantized


def test_tags(hub):
    hub.files[FIRST] |= dict.fromkeys(PUBLISHED, b"")
    assert locate(NAME, None, False)[1] == []  # it has ordinary weights too
    for tag, expected in {
        "Q4_K": ["m-Q4_K.gguf"],
        "q4_k_m": ["m-Q4_K_M.gguf"],
        "Q4_0": ["m.q4_0.GGUF"],
        "F16": ["m_f16.gguf"],
        "UD-Q5_K_M": ["m-UD-Q5_K_M.gguf"],
        "m-Q5_K_M.gguf": ["m-Q5_K_M.gguf"],
        "Q8_0": PUBLISHED[-2:],
        PUBLISHED[-1]: PUBLISHED[-2:],
    }.items():
        assert locate(f"{NAME}:{tag}", None, False)[1] == expected
    for tag, problem in {
        "F32": "no GGUF model with F32 in its name. It has Q8_0/m-00001-of-00002.gguf, m-BF16",
        "Q4": "no GGUF model with Q4 in",
        "Q5_K_M": "several GGUF models with Q5_K_M: m-Q5_K_M.gguf, m-UD-Q5_K_M.gguf",
    }.items():
        with pytest.raises(ValueError, match=problem):
            locate(f"{NAME}:{tag}", None, False)


def test_plan_and_refusals_download_no_weights(gguf_hub, monkeypatch):
    monkeypatch.setattr(remote, "PIECE", 2**10)
    assert "Weights" in invoke("plan", f"{NAME}:Q8_0", "--memory", "1GB").output
    size = sum(map(len, gguf_hub.files[FIRST].values()))
    assert 0 < gguf_hub.bytes_in_ranges < size / 5
    name = max(gguf_hub.files[FIRST])
    gguf_hub.files[FIRST][name] = gguf_hub.files[FIRST][name][:-100]
    with pytest.raises(ValueError, match="cut off"):
        harsh_llm(NAME)
    assert not gguf_hub.asked_for


def test_a_hub_that_refuses(gguf_hub):
    gguf_hub.sends_ranges = False
    with pytest.raises(ValueError, match="hf download"):
        Pretrained.open(NAME, None, False)
    gguf_hub.is_gated = True
    with pytest.raises(ValueError, match=r"Cannot read Q8_0/m-Q8_0-00001.* 401"):
        Pretrained.open(NAME, None, False)


@pytest.mark.parametrize(("revision", "context"), [(None, 640), ("next", 99)])
def test_online_and_then_offline(gguf_hub, use_endpoint, dead_endpoint, revision, context):
    expected = answer(f"{NAME}:q8_0", revision=revision)
    commit, ranges = gguf_hub.branches[revision or "main"], gguf_hub.bytes_in_ranges
    assert ModelFiles(Pretrained.open(NAME, revision, False), None).commit == commit
    assert gguf_hub.bytes_in_ranges == ranges  # it was read from the cache
    assert not scan_cache_dir(constants.HF_HUB_CACHE).warnings
    use_endpoint(dead_endpoint)
    assert answer(f"{NAME}:Q8_0", revision=revision) == expected
    for each in (revision, commit):
        assert Pretrained.open(NAME, each, False).config.max_position_embeddings == context
    with pytest.raises(ValueError, match=r"no GGUF model with Q4_0.*cannot be reached"):
        Pretrained.open(f"{NAME}:Q4_0", revision, False)


def test_offline_a_file_is_found_at_any_depth(gguf_hub, use_endpoint, dead_endpoint):
    gguf_hub.files[FIRST] = {"a/b/m-Q8_0.gguf": gguf_hub.files[SECOND]["m-Q8_0.gguf"]}
    paths = Pretrained.open(NAME, None, False).files.paths()
    use_endpoint(dead_endpoint)
    assert Pretrained.open(NAME, None, False).files.paths() == paths


def test_the_weights_come_from_the_commit_whose_header_was_read(gguf_hub):
    pretrained = Pretrained.open(NAME, None, False)
    gguf_hub.branches["main"] = SECOND
    assert [FIRST in path.parts for path in pretrained.files.paths()] == [True, True]
