"""Each setting of a generation config gives Transformers' tokens, or is refused."""

import dataclasses
import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from minipaged import LLM
from minipaged.api import defaults
from support.checkpoints import edit_json
from support.commands import invoke
from support.harness import generate, harsh_llm
from support.servers import gated_server
from support.speculating import speculating_llm
from support.tiny import VOCAB_SIZE, byte_tokenizer, random_ids

LENGTH = 40
PROMPTS = [[7], random_ids(12)]


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "model")


def configure(folder, **settings):
    settings = {"max_new_tokens": LENGTH} | settings
    (folder / "generation_config.json").write_text(json.dumps(settings))


def transformers_tokens(folder, prompts=PROMPTS):
    """Transformers reads the folder by itself, and `generate` is told nothing."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), byte_tokenizer()
    outputs = [model.generate(torch.tensor([each]), tokenizer=tokenizer)[0] for each in prompts]
    return [output[len(prompt) :].tolist() for prompt, output in zip(prompts, outputs, strict=True)]


def our_tokens(folder, **options):
    prompts = [{"prompt_token_ids": prompt} for prompt in PROMPTS]
    results = harsh_llm(folder, **options).generate(prompts, use_tqdm=False)
    return [list(result.outputs[0].token_ids) for result in results]


@pytest.fixture(scope="module")
def plain(tiny_folder, tmp_path_factory):
    folder = shutil.copytree(tiny_folder, tmp_path_factory.mktemp("plain") / "model")
    configure(folder)
    return transformers_tokens(folder)


def letter_in(token_ids):
    return next(filter(str.isalpha, filter(str.isascii, byte_tokenizer().decode(token_ids))))


# From the tokens that the model gives with no setting, to settings that change them.
HONOURED = {
    "no_repeat_ngram_size": lambda said: {"no_repeat_ngram_size": 1},
    "bad_words_ids": lambda said: {"bad_words_ids": [said[3:5], said[9:10]]},
    "suppress_tokens": lambda said: {"suppress_tokens": said[:2]},
    "sequence_bias": lambda said: {"sequence_bias": [[said[3:5], -3.0], [[9], 4.0]]},
    "forced_bos_token_id": lambda said: {"forced_bos_token_id": 0},
    "min_length": lambda said: {"eos_token_id": said[2], "min_length": 15},
    "min_new_tokens": lambda said: {"eos_token_id": said[2], "min_new_tokens": 3},
    "stop_strings": lambda said: {"stop_strings": [letter_in(said)]},
    "repetition_penalty": lambda said: {"repetition_penalty": 0.5},
}


@pytest.mark.parametrize("name", HONOURED)
def test_a_setting_gives_transformers_tokens(folder, plain, name):
    settings = HONOURED[name](plain[1])
    configure(folder, **{key: value for key, value in settings.items() if key != name})
    without = transformers_tokens(folder)
    configure(folder, **settings)
    assert our_tokens(folder) == transformers_tokens(folder) != without


def test_settings_together_and_with_speculation(folder, plain):
    names = HONOURED.keys() - {"sequence_bias", "stop_strings"}
    settings = {key: value for name in names for key, value in HONOURED[name](plain[1]).items()}
    configure(folder, **settings | {"min_length": 30, "no_repeat_ngram_size": 2})
    ours = our_tokens(folder, speculative_config={"method": "ngram"})
    assert ours == transformers_tokens(folder)


def test_suppressed_tokens_leave_speculation_on(folder):
    """Gemma 4 Unified has some."""
    configure(folder, suppress_tokens=[*range(3, VOCAB_SIZE)])
    llm = speculating_llm(folder)
    assert generate(llm, [7], None).token_ids == transformers_tokens(folder)[0]
    assert llm.engine.stats().draft_tokens > 0


def test_a_ban_gives_way_where_a_constraint_allows_nothing_else(folder):
    configure(folder, no_repeat_ngram_size=2, min_length=LENGTH, eos_token_id=1)
    llm = harsh_llm(folder)
    params = llm.get_default_sampling_params()
    params = dataclasses.replace(params, structured_outputs={"choice": ["banana"]})
    assert generate(llm, "Hi", params).text == "banana"


def test_sampling_turns_contrastive_search_off(folder):
    configure(folder, do_sample=True, top_k=1, penalty_alpha=0.6)
    assert our_tokens(folder) == transformers_tokens(folder)


def test_what_changes_no_token_is_accepted(folder, plain):
    off = {"num_beams": 1, "guidance_scale": 1.0, "no_repeat_ngram_size": 0, "min_length": 0}
    unsampled = {"temperature": 0.7, "typical_p": 0.5, "eta_cutoff": 0.1}
    others = {"max_length": 50, "use_cache": True, "length_penalty": 2.0, "presence_penalty": 1.5}
    configure(folder, **off, **unsampled, **others, renormalize_logits=True)
    assert our_tokens(folder) == transformers_tokens(folder) == plain


@pytest.mark.parametrize(
    "settings",
    [
        {"num_beams": 4},
        {"do_sample": True, "typical_p": 0.9},
        {"do_sample": True, "epsilon_cutoff": 0.01},
        {"forced_eos_token_id": 0},
        {"begin_suppress_tokens": [5]},
        {"encoder_no_repeat_ngram_size": 1},
        {"exponential_decay_length_penalty": [2, 1.5]},
        {"penalty_alpha": 0.6},
        {"watermarking_config": {"bias": 2.0}},
        {"repetition_penalty": 1.2, "sequence_bias": [[[9], 4.0]]},
        # Values that nothing could follow.
        {"do_sample": True, "top_p": 1.5},
        {"do_sample": True, "temperature": "0.7"},
        {"max_new_tokens": 0},
        {"min_new_tokens": LENGTH + 1},
        {"no_repeat_ngram_size": "3"},
        {"bad_words_ids": [[VOCAB_SIZE]]},
        {"forced_bos_token_id": VOCAB_SIZE},
    ],
    ids=str,
)
def test_the_rest_is_refused_with_an_override_that_works(folder, settings):
    configure(folder, **settings)
    name = list(settings)[-1]
    override = json.dumps({name: None})
    with pytest.raises(ValueError, match=f"--override-generation-config '{override}'"):
        LLM(folder)
    assert generate(harsh_llm(folder, override_generation_config=override), [7], None).token_ids


def test_an_override_changes_neither_the_model_nor_other_settings(folder):
    configure(folder, do_sample=True, temperature=0.6, top_k=9)
    model = AutoModelForCausalLM.from_pretrained(folder)
    llm = harsh_llm(model, override_generation_config={"top_k": 3, "eos_token_id": 5})
    params = llm.get_default_sampling_params()
    assert (params.temperature, params.top_k, model.generation_config.top_k) == (0.6, 3, 9)
    assert llm.engine.validator.end_token_ids == {5}
    for bad, problem in [({"num_beam": 1}, "no setting 'num_beam'"), ("{", "JSON"), ([], "a dict")]:
        with pytest.raises(ValueError, match=problem):
            LLM(folder, override_generation_config=bad)


def test_a_draft_models_generation_config_does_not_matter(folder, tiny_folder):
    configure(folder, num_beams=4)
    assert harsh_llm(tiny_folder, speculative_config={"model": folder}).engine.speculator


def test_a_setting_reaches_chats_commands_files_and_the_server(folder, tmp_path):
    tokenizer, allowed = byte_tokenizer(), byte_tokenizer().convert_tokens_to_ids("z")
    configure(folder, max_new_tokens=3, suppress_tokens=[*{*range(VOCAB_SIZE)} - {allowed}])
    assert tokenizer.decode(transformers_tokens(folder)[0]) == "zzz"
    hello = [{"role": "user", "content": "Hi"}]
    assert harsh_llm(folder).chat(hello)[0].outputs[0].text == "zzz"

    flags = "--model", folder, "--max-tokens", 3, "--device", "cpu", "--num-blocks", 64
    assert invoke("generate", "Hi", *flags).stdout == "Hizzz\n"
    assert invoke("chat", *flags, stdin="Hi\n").stdout == "zzz\n"
    (tmp_path / "in.txt").write_text("Hi\n")
    invoke("generate", "-i", tmp_path / "in.txt", "-o", tmp_path / "out.jsonl", *flags)
    assert json.loads((tmp_path / "out.jsonl").read_text().splitlines()[-1])["text"] == "zzz"

    with gated_server(folder) as server:
        server.gate.set()
        answer = json.loads(server.call("/v1/chat/completions", {"messages": hello}).text)
    assert answer["choices"][0]["message"]["content"] == "zzz"


def test_verify_knows_that_min_new_tokens_replaces_min_length(folder):
    configure(folder)
    end = generate(harsh_llm(folder), "Hi", None).token_ids[2]
    configure(folder, eos_token_id=end, min_new_tokens=0, min_length=20)
    assert "1 of 1 answers equal" in invoke("verify", folder, "--prompt", "Hi").stdout


def test_verify_applies_the_settings_on_both_sides(folder, monkeypatch):
    edit_json(folder / "generation_config.json", no_repeat_ngram_size=1, num_beams=2)
    command = "verify", folder, "--override-generation-config", '{"num_beams": null}'
    assert "4 of 4 answers equal" in invoke(*command).stdout
    monkeypatch.setattr(defaults, "PROCESSED", ())
    assert invoke(*command).exit_code == 1
