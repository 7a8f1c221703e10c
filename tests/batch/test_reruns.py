"""No run and no rerun mixes two inputs, two models or two ways of asking."""

import dataclasses
import hashlib
import json
import os
import shutil

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file

from minipaged.batch import fingerprint, identity
from minipaged.batch.results import ResultFile
from minipaged.cli import generate_file
from minipaged.config import EngineConfig
from minipaged.loading.pretrained import Pretrained
from support.batches import json_lines, openai_entry, read
from support.checkpoints import edit_config, edit_json, edit_weights
from support.commands import invoke
from support.tiny import tiny_model

DOWN = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture
def model(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "model")


@pytest.fixture
def after_the_first_result(monkeypatch):
    def install(action):
        add, actions = ResultFile.add, [action]

        def add_and_act(*arguments):
            add(*arguments)
            if actions:
                actions.pop()()

        monkeypatch.setattr(ResultFile, "add", add_and_act)

    return install


def fingerprint_of(folder, tokenizer=None):
    return fingerprint.ModelFiles(Pretrained.open(folder, None, False), tokenizer).fingerprint()


def retrain(folder):
    edit_weights(folder, lambda tensors: tensors[DOWN].mul_(1.01))


def append(path, text=" "):
    path.write_text(path.read_text() + text)


@pytest.mark.parametrize("saved", ["rewritten", "cut", "deleted"])
def test_a_run_uses_the_input_as_it_was(run, tmp_path, requests, after_the_first_result, saved):
    lines = [f"{number} {'a' * 30}" for number in range(40)]
    entries = [json.dumps(line) + " " * 10_000 for line in lines]  # so that no buffer holds them
    path, text = tmp_path / "in.jsonl", "\n".join(entries)
    actions = {
        "rewritten": lambda: path.write_text(" " + text.replace("a", "b")),
        "cut": lambda: path.write_text("\n".join(entries[:10])),
        "deleted": path.unlink,
    }
    after_the_first_result(actions[saved])
    result = run(text, "--max-num-seqs", 2, name="in.jsonl", limit=1)
    assert [request.prompt for request in requests] == lines
    assert len(result.records) == 40 and "holds 40 results" in result.stdout
    assert "changed during the run" in result.stderr
    assert "40 of them from an earlier run" in run(text, name="in.jsonl", limit=1).stdout


def test_an_input_that_is_being_written_is_refused(run, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "copyfileobj", lambda *_: append(tmp_path / "in.txt"))
    with pytest.raises(ValueError, match="is being written"):
        run("a")


def test_results_that_were_lost_to_another_program_are_not_counted(
    run, tmp_path, after_the_first_result
):
    after_the_first_result(lambda: (tmp_path / "out.jsonl").write_text(""))
    with pytest.raises(ValueError, match="Another program changed"):
        run("a\nb")
    assert len(run("a\nb").records) == 2


def test_a_copy_of_the_model_resumes_and_a_retrained_one_is_refused(run, model):
    run("a")
    again = run("a\nb", model=model)
    assert "2 results, 1 of them" in again.stdout
    retrain(model)
    for content in ("a\nb", "a\nb\nc"):
        with pytest.raises(ValueError, match=r"other weights.*It is unchanged"):
            run(content, model=model)


def test_a_model_that_is_saved_while_it_loads_is_refused(run, model, monkeypatch):
    load = generate_file.LLM
    monkeypatch.setattr(generate_file, "LLM", lambda *a, **k: retrain(model) or load(*a, **k))
    with pytest.raises(ValueError, match="changed while it was loaded"):
        run("a", model=model)


CHANGES = {
    "one matrix": retrain,
    "one norm": lambda f: edit_weights(f, lambda t: t["model.norm.weight"][5:6].add_(1)),
    "one token": lambda f: edit_weights(f, lambda t: t["model.embed_tokens.weight"][77].add_(1)),
    "config": lambda f: edit_config(f, rms_norm_eps=0.1),
    "generation config": lambda f: edit_json(f / "generation_config.json", eos_token_id=9),
    "chat template": lambda f: append(f / "chat_template.jinja", "!"),
    "tokenizer": lambda f: edit_json(f / "tokenizer.json", post_processor=None),
    "tokenizer config": lambda f: edit_json(f / "tokenizer_config.json", eos_token="<s>"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_fingerprint_sees_a_change_to(change, model, tiny_folder):
    (model / "README.md").write_text("A copy.")
    assert fingerprint_of(model) == fingerprint_of(tiny_folder)
    CHANGES[change](model)
    assert fingerprint_of(model) != fingerprint_of(tiny_folder)
    is_in_tokenizer = change.startswith(("tokenizer", "chat"))
    assert (fingerprint_of(tiny_folder, model) != fingerprint_of(tiny_folder)) == is_in_tokenizer


def test_the_fingerprint_is_the_same_for_a_pickle(model, tiny_folder):
    torch.save(load_file(tiny_folder / "model.safetensors"), model / "pytorch_model.bin")
    (model / "model.safetensors").unlink()
    assert fingerprint_of(model) == fingerprint_of(tiny_folder)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_the_fingerprint_sees_an_adapter_and_its_base(model, tiny_folder, tmp_path):
    from peft import LoraConfig, get_peft_model

    adapter = tmp_path / "adapter"
    get_peft_model(tiny_model("llama"), LoraConfig(r=2)).save_pretrained(adapter)
    options, seen = adapter / "adapter_config.json", []
    for change in [
        lambda: edit_json(options, base_model_name_or_path=str(tiny_folder)),
        lambda: edit_json(options, base_model_name_or_path=str(model)),  # a copy
        lambda: edit_json(options, lora_alpha=99),
        lambda: edit_weights(adapter, lambda t: t[max(t)][1].add_(1), "adapter_model.safetensors"),
        lambda: retrain(model),
    ]:
        change()
        seen.append(fingerprint_of(adapter))
    assert seen[0] == seen[1] and len(set(seen)) == 4


def test_the_fingerprint_reads_little_of_a_matrix_but_some_of_every_expert(monkeypatch):
    sizes, as_bytes = [], fingerprint._bytes
    monkeypatch.setattr(fingerprint, "_bytes", lambda t: sizes.append(t.numel()) or as_bytes(t))
    experts = torch.zeros(40, 1024, 8, dtype=torch.bfloat16)
    before = fingerprint._hash_tensor(experts, 99)
    assert sum(sizes) == experts.numel() / 64
    experts[37] += 1
    assert fingerprint._hash_tensor(experts, 99) != before


@pytest.fixture
def publish(tiny_folder, tmp_path, monkeypatch):
    """Puts a commit of someone/tiny into the hub's cache, as its newest."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "cache" / "models--someone--tiny"
    (repository / "refs").mkdir(parents=True)

    def publish(commit):
        shutil.copytree(tiny_folder, repository / "snapshots" / commit, copy_function=shutil.copy)
        (repository / "refs" / "main").write_text(commit)

    return publish


def test_a_hub_model_that_has_moved_names_the_revision_that_resumes(run, publish):
    publish("a" * 40)
    run("a", model="someone/tiny")
    publish("b" * 40)
    with pytest.raises(ValueError, match=f"another model, or by this at --revision {'a' * 40}"):
        run("a\nb", model="someone/tiny")
    assert "1 of them" in run("a\nb", "--revision", "a" * 40, model="someone/tiny").stdout
    assert "2 of them" in run("a\nb\nc").stdout  # the same files, in a folder


def test_another_way_of_asking_is_another_job(run, tmp_path):
    def flags(system="S", template="Q: {prompt}", order="ab"):
        schema = {"properties": {name: {"const": 1} for name in order}, "const": {}}
        (tmp_path / "schema.json").write_text(json.dumps(schema))
        return "--system", system, "--template", template, "--json-schema", tmp_path / "schema.json"

    run("a", *flags(), limit=200)
    for change in [{"system": "T"}, {"template": "R: {prompt}"}, {"order": "ba"}]:
        with pytest.raises(ValueError, match="other settings"):
            run("a\nb", *flags(**change), limit=200)
    assert "1 of them" in run("a\nb", *flags(), limit=200).stdout


@pytest.mark.parametrize("change", [("--chat",), ("--max-tokens", 6)], ids=str)
def test_free_text_keeps_its_form_and_its_limit(run, change):
    run("a")
    with pytest.raises(ValueError, match=r"other settings|another --max-tokens"):
        run("a\nb", *change)


def test_each_option_of_the_engine_is_compared_or_may_change():
    in_the_fingerprint = "tokenizer revision trust_remote_code"
    no_flags = "skip_tokenizer_init seed"
    change_no_answer = """device attention_backend enforce_eager model_impl tensor_parallel_size
        block_size num_blocks kv_cache_memory_bytes gpu_memory_utilization enable_prefix_caching
        max_num_seqs max_num_batched_tokens preemption_mode swap_space speculative_config"""
    known = {*f"{in_the_fingerprint} {no_flags} {change_no_answer}".split(), "max_model_len"}
    known |= {*identity.SETTINGS, *identity.NUMBER_FORMATS}
    assert {field.name for field in dataclasses.fields(EngineConfig)} <= known


def write_in_format_1(path, model, entry="a", line=1, **flags):
    """The earliest kind of record."""
    settings = {"max_tokens": 128, "model": model, "revision": None, "tokenizer": None} | flags
    hashed = f"{json.dumps(settings)}\n{line}\n{entry}"
    key = hashlib.blake2b(hashed.encode(), digest_size=8).hexdigest()
    path.write_text(json_lines([{"format": 1, "line": line, "text": "b", "key": key}]))
    return read(path)[0]


def test_format_1_resumes_as_format_1_unless_the_model_is_newer(run, model, tmp_path, caplog):
    output = tmp_path / "out.jsonl"
    record = write_in_format_1(output, os.path.realpath(model))
    for flags in [("--quantization", "int8"), ("--chat",), ("--template", "Q: {prompt}")]:
        with pytest.raises(ValueError, match="other settings"):
            run("a\nb", *flags, model=model, limit=None)
    first, second = run("a\nb", "--max-model-len", 8, model=model, limit=None).records
    assert first == record and second["format"] == 1 and not second.keys() & {"options", "model"}
    assert "did not record" in caplog.text
    retrain(model)
    append(output, '{"form')
    os.utime(output, (1e9, 1e9))
    for _ in range(2):  # the first refusal must not renew the date
        with pytest.raises(ValueError, match="model's files are newer"):
            run("a\nb\nc", model=model, limit=None)


def test_format_1_resumes_with_a_setting_of_the_model_turned_off(run, model, tmp_path):
    write_in_format_1(tmp_path / "out.jsonl", os.path.realpath(model), max_tokens=5)
    flag = "--override-generation-config"
    with pytest.raises(ValueError, match="other settings"):
        run("a\nb", flag, '{"no_repeat_ngram_size": 2}', model=model)
    assert "2 results, 1 of them" in run("a\nb", flag, '{"num_beams": null}', model=model).stdout


def test_format_1_that_is_finished_opens_beside_a_newer_copy_of_the_model(run, model, tmp_path):
    record = write_in_format_1(tmp_path / "out.jsonl", os.path.realpath(model))
    os.utime(tmp_path / "out.jsonl", (1e9, 1e9))
    result = run("a", model=model, limit=None)
    assert result.records == [record] and result.exit_code == 0
    with pytest.raises(ValueError, match="other prompts"):  # here a new date would not help
        run("b\nc", model=model, limit=None)


TWO_MODELS = [json.dumps(openai_entry(name, prompt="a", model=name)) for name in ("big", "small")]


@pytest.mark.parametrize(
    ("name", "content", "line", "entry"),
    [
        ("in.csv", "Saved,today\nid,prompt\n1,a\n2,b", 3, '{"id": "1", "prompt": "a"}'),
        ("in.csv", "prompt,n\na,1\nb,2", 2, '{"id": null, "prompt": "a"}'),
        ("in.txt", "a\tb\nc\td", 1, "a\tb"),
        ("in.jsonl", "\n".join(TWO_MODELS), 1, TWO_MODELS[0]),
    ],
    ids=["title", "setting", "tabs", "two models"],
)
def test_format_1_resumes_on_an_input_that_a_new_job_would_question(
    run, tiny_folder, tmp_path, name, content, line, entry
):
    with pytest.raises(ValueError, match=r"looks like|two models"):
        run(content, name=name)
    model = os.path.realpath(tiny_folder)
    write_in_format_1(tmp_path / "out.jsonl", model, entry, line, max_tokens=5)
    assert "2 results, 1 of them" in run(content, name=name).stdout


def test_format_1_takes_a_first_download_but_not_a_later_commit(run, publish, tmp_path):
    output = tmp_path / "out.jsonl"
    write_in_format_1(output, "someone/tiny")
    os.utime(output, (1e9, 1e9))
    publish("a" * 40)
    assert "2 results, 1 of them" in run("a\nb", model="someone/tiny", limit=None).stdout
    publish("b" * 40)
    os.utime(output, (1e9, 1e9))
    with pytest.raises(ValueError, match="model's files are newer"):
        run("a\nb\nc", model="someone/tiny", limit=None)


def test_format_1_takes_any_download_of_the_commit_that_it_names(run, publish, tmp_path):
    write_in_format_1(tmp_path / "out.jsonl", "someone/tiny", revision="a" * 40, max_tokens=5)
    os.utime(tmp_path / "out.jsonl", (1e9, 1e9))
    publish("a" * 40)
    publish("b" * 40)
    assert "2 results" in run("a\nb", "--revision", "a" * 40, model="someone/tiny").stdout


def test_a_first_download_hides_no_change_to_a_folder_and_is_none_itself(publish, model):
    def last_change(name, tokenizer):
        return fingerprint.ModelFiles(Pretrained.open(name, None, False), tokenizer).last_change()

    publish("a" * 40)
    for path in model.iterdir():
        os.utime(path, (1e9, 1e9))
    assert last_change("someone/tiny", str(model)) == last_change(model, "someone/tiny") == 1e9


def test_a_failed_entry_in_openais_format_has_one_record_until_it_succeeds(run, tmp_path):
    entries = [
        openai_entry("bad", prompt="a", top_p=7),
        openai_entry("cut", prompt="a", structured_outputs={"regex": "x{9}"}),
        openai_entry("good", prompt="a", max_tokens=2),
    ]
    output = tmp_path / "out.jsonl"
    output.touch(0o640)
    mode = output.stat().st_mode
    for _ in range(2):
        result = run(json_lines(entries), name="in.jsonl")
        bad, cut, good = result.records
        assert (bad["custom_id"], bad["response"], cut["response"]) == ("bad", None, None)
        assert (bad["error"]["code"], cut["error"]["code"]) == ("invalid_request", "cut_off")
        assert "top_p" in bad["error"]["message"] and result.exit_code == 1
        assert "holds 1 results" in result.stdout
    del entries[0]["body"]["top_p"]
    again = run(json_lines(entries), name="in.jsonl", limit=9)
    assert [record["error"] for record in again.records] == [None] * 3 and again.exit_code == 0
    assert again.records[2] == good and output.stat().st_mode == mode
    assert not list(tmp_path.glob("*.tmp"))


def test_another_model_answers_only_if_it_was_chosen_for_the_whole_file(run, tmp_path):
    entries = [openai_entry(name, prompt="a", model=name) for name in ("big", "small")]
    with pytest.raises(ValueError, match=r"two models, \['big', 'small'\]"):
        run(json_lines(entries), name="in.jsonl")
    (tmp_path / "in.jsonl").write_text(json_lines(entries[:1]))
    with pytest.raises(ValueError, match=r"asks for 'big'\. Give --model"):
        invoke("generate", "-i", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl")
