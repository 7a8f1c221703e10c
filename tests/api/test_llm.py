"""`LLM`: what it accepts, what it refuses, and what it leaves behind."""

import dataclasses
import gc
import logging
import re
import weakref

import numpy as np
import pytest
import torch
import typer

from minipaged import LLM, SamplingParams
from minipaged.cli import app
from minipaged.config import EngineConfig
from minipaged.models.base import ModelShape
from minipaged.runner import sizing
from support.harness import ROOT, as_prompt, drain, generate, greedy, harsh_llm
from support.tiny import VOCAB_SIZE, tiny_model

BYTES_PER_BLOCK = 16 * ModelShape(2, 6, 2, 12, 72, VOCAB_SIZE).kv_bytes_per_token(torch.float32)


@pytest.fixture
def llm(tiny_folder):
    return harsh_llm(tiny_folder)


def test_results_keep_the_order_and_form_of_the_prompts(llm, capsys):
    ids = llm.get_tokenizer().encode("hi")
    forms = ["hi", {"prompt": "hi"}, *map(as_prompt, [ids, np.array(ids), torch.tensor(ids)])]
    results = llm.generate(forms, [greedy(5 - i) for i in range(5)])
    assert [result.prompt for result in results] == ["hi", "hi", None, None, None]
    longest = results[0].outputs[0].token_ids
    assert [r.outputs[0].token_ids for r in results] == [longest[: 5 - i] for i in range(5)]
    assert "5/5" in capsys.readouterr().err
    llm.generate("hi", use_tqdm=False)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("prompts", "params", "problem"),
    [
        ("", None, "prompt is empty"),
        ([], None, "non-empty list"),
        (["hi", ""], None, r"prompts\[1\]: The prompt is empty"),
        (as_prompt([]), None, "prompt is empty"),
        (as_prompt([1, -1]), None, "in the prompt .* not -1"),
        (as_prompt([VOCAB_SIZE]), None, f"in the prompt .* not {VOCAB_SIZE}"),
        (as_prompt([1.0]), None, "not 1.0"),
        (as_prompt("12"), None, "list of integers"),
        ([1, 2], None, "prompt_token_ids"),
        ({"prompt": "hi", "image": 1}, None, "A prompt must be"),
        ("a\ud800", None, "not valid Unicode at character 1"),
        ("x" * 3000, None, "the KV pool allows 1024"),
        ("hi", greedy(1, logit_bias={VOCAB_SIZE: 1}), f"logit_bias .* not {VOCAB_SIZE}"),
        ("hi", greedy(1, stop_token_ids=[VOCAB_SIZE]), f"stop_token_ids .* not {VOCAB_SIZE}"),
        ("hi", greedy(1, logprobs=10**6), "logprobs must be"),
        ("hi", {"temperature": 0}, "must be a SamplingParams"),
        (["a", "b"], [greedy(1)], "2 prompts but 1"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_bad_input_is_named_and_leaves_nothing_queued(llm, prompts, params, problem):
    with pytest.raises(ValueError, match=problem):
        llm.generate(prompts, params)
    assert not llm.engine.has_unfinished_requests()


def test_changing_params_later_affects_only_later_requests(llm):
    params = greedy(3, stop_token_ids=[])
    llm.engine.add_request("a", "hi", params)
    params.stop_token_ids += range(VOCAB_SIZE)
    params.temperature = float("nan")
    assert len(drain(llm.engine)["a"].outputs[0].token_ids) == 3
    with pytest.raises(ValueError, match="temperature"):
        llm.generate("hi", params)


def test_streams_can_be_interleaved_and_abandoned(llm):
    expected = [generate(llm, prompt, greedy(30)).text for prompt in ("a", "b")]
    a, b, abandoned = (llm.stream(prompt, greedy(30)) for prompt in "abc")
    starts = next(a), next(b), next(abandoned)
    abandoned.close()
    assert llm.engine.stats().running == 2
    assert [starts[0] + "".join(a), starts[1] + "".join(b)] == expected
    assert llm.engine.stats().used_blocks == 0
    with pytest.raises(ValueError, match="empty"):
        llm.stream("")


def test_without_a_tokenizer_text_is_refused():
    llm = harsh_llm(tiny_model("gpt2"))
    assert generate(llm, [1], greedy(3)).text == ""
    for call in (lambda: llm.generate("hi"), lambda: generate(llm, [1], greedy(3, stop="."))):
        with pytest.raises(ValueError, match="needs a tokenizer"):
            call()


def test_close_frees_the_model_and_the_pool(tiny_folder):
    with LLM(tiny_folder) as llm:
        llm.engine.add_request("a", "hi")
        runner = llm.engine.runner
        references = [weakref.ref(runner.model), weakref.ref(runner.caches[0].keys)]
    assert [reference() for reference in references] == [None, None]
    assert llm.engine.step() == []
    llm.close()
    with pytest.raises(ValueError, match="closed"):
        llm.generate("hi")


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"blok_size": 8}, "Did you mean 'block_size'"),
        ({"enable_lora": True}, "no option 'enable_lora'"),
        ({"block_size": 0}, "block_size must be an integer from 1 to 256"),
        ({"block_size": 257}, "block_size"),
        ({"dtype": "int8"}, "dtype"),
        ({"device": "tpu"}, "device"),
        ({"device": "cuda:63"}, "sees .* GPUs"),
        ({"gpu_memory_utilization": 90}, "gpu_memory_utilization"),
        ({"attention_backend": "flash"}, "attention_backend"),
        ({"max_num_batched_tokens": 0}, "max_num_batched_tokens"),
        ({"max_model_len": 2049}, "at most 2048"),
        ({"num_blocks": 10**13}, "does not fit"),
        ({"kv_cache_memory_bytes": 10**16}, "does not fit"),
        ({"kv_cache_memory_bytes": 10}, "too small"),
        ({"kv_cache_memory_bytes": 10**6, "num_blocks": 5}, "give one"),
        ({"tokenizer": 5}, "tokenizer must be"),
    ],
    ids=str,
)
def test_bad_options_are_named(tiny_folder, options, problem):
    with pytest.raises(ValueError, match=problem):
        LLM(tiny_folder, **options)


def test_the_size_of_the_pool(tiny_folder, monkeypatch, caplog):
    def num_blocks(**options):
        return LLM(tiny_folder, device="cpu", **options).engine.stats().num_blocks

    assert num_blocks(max_num_seqs=3, max_model_len=40) == 9
    assert num_blocks(kv_cache_memory_bytes=200 * BYTES_PER_BLOCK + 1) == 200
    assert "fewer than max_model_len" not in caplog.text
    monkeypatch.setattr(sizing, "available_memory", lambda: 40 * BYTES_PER_BLOCK)
    with caplog.at_level(logging.INFO, "minipaged"):
        assert num_blocks() == 10
    assert "KV pool: 160 tokens" in caplog.text
    assert "fewer than max_model_len (2,048)" in caplog.text


def test_the_checkpoints_sampling_defaults_apply_only_without_params():
    model = tiny_model("llama")
    model.generation_config.update(do_sample=True, temperature=0.6, top_k=20, top_p=0.9)
    llm = harsh_llm(model)
    assert llm.get_default_sampling_params() == SamplingParams(temperature=0.6, top_k=20, top_p=0.9)
    plain = harsh_llm(tiny_model("llama"))
    assert plain.get_default_sampling_params() == SamplingParams(temperature=0)
    assert generate(llm, [1], SamplingParams(seed=1)) == generate(
        plain, [1], SamplingParams(seed=1)
    )


@pytest.mark.hub
@pytest.mark.parametrize("page", ["README.md", "docs/api.md", "docs/speculation.md"])
def test_the_examples_in_the_docs_run(page, capsys):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    exec("\n".join(examples), {"__name__": "__main__"})
    assert capsys.readouterr().out.strip()


def test_nothing_keeps_a_tokenizer_after_logprobs(tiny_folder):
    with harsh_llm(tiny_folder) as llm:
        assert generate(llm, "a", greedy(2, logprobs=2)).logprobs
        tokenizer = weakref.ref(llm.get_tokenizer())
    del llm
    gc.collect()
    assert tokenizer() is None


def test_every_option_is_documented_and_is_a_flag():
    names = [field.name for field in dataclasses.fields(EngineConfig)]
    page = (ROOT / "docs/api.md").read_text("utf-8")
    assert [name for name in names if f"`{name}`" not in page] == []
    flags = {each.name for each in typer.main.get_command(app).commands["serve"].params}
    assert set(names) - flags == {"skip_tokenizer_init"}  # a server needs text
