"""The whole engine on the Triton kernels: on the GPU if there is one, else in the interpreter."""

import json
from unittest import mock

import pytest
import torch

from minipaged.parity import load_reference, reference_greedy
from minipaged.sequence import Chunk, Sequence
from minipaged_kernels.gpu.graphs import cuda_graphs
from support.harness import (
    TRITON_DEVICE,
    as_prompt,
    assert_matches_hf,
    crowded_pool,
    generate,
    greedy,
    harsh_llm,
    run_python,
)
from support.speculating import assert_accepted_and_rejected, scripted_llm
from support.tiny import PLAIN, random_ids, tiny_model

pytestmark = pytest.mark.triton


def triton_llm(model, **options):
    llm = harsh_llm(model, device=TRITON_DEVICE, attention_backend="triton", **options)
    assert llm.engine.runner.backend.name == "triton"
    return llm


@pytest.mark.parametrize("family", PLAIN)
def test_with_chunking_prefix_hits_and_preemption(family):
    model = tiny_model(family)
    prompts = [random_ids(8) + random_ids(length, seed=length) for length in (7, 4)]
    num_blocks = crowded_pool(prompts, 8, 6, block_size=4)
    llm = triton_llm(model, block_size=4, num_blocks=num_blocks, max_num_batched_tokens=11)
    assert_matches_hf(llm, model, prompts, 6)
    stats = llm.engine.stats()
    assert stats.preemptions > 0 and stats.prefix_hit_tokens > 0
    assert llm.steps[0] == [(0, 11)]


@pytest.mark.parametrize("family", ["mistral", "gemma4_text", "lfm2", "qwen3_5_moe_text"])
def test_windows_states_and_experts(family):
    """Attention runs on Triton, in views of one pool. Recurrences and experts do not."""
    model = tiny_model(family)
    llm = triton_llm(model, block_size=4, max_num_batched_tokens=11)
    assert_matches_hf(llm, model, [random_ids(length, seed=length) for length in (17, 4)], 6)
    assert llm.engine.runner.layout.is_hybrid and llm.steps[0] == [(0, 11)]


@pytest.mark.hub
def test_a_few_tokens_of_a_real_model():
    llm = triton_llm("distilbert/distilgpt2")
    prompt = llm.get_tokenizer().encode("Paging is a way")
    expected = reference_greedy(load_reference("distilbert/distilgpt2"), prompt, 4)
    assert generate(llm, prompt, greedy(4)).token_ids == expected.token_ids


def eager_stand_in(calls):
    """Like a graph, it sees only the static buffers, and always returns the same tensor."""

    def record(forward):
        output = forward()

        def replay():
            calls.append(len(output))
            return output.copy_(forward())

        return replay

    return record


def with_graphs(llm, most_sequences, record, longest_chunk=1):
    """As a GPU would have them, but recorded by `record`."""
    runner = llm.engine.runner
    with mock.patch.multiple(torch.cuda, graph_pool_handle=mock.DEFAULT, Stream=mock.DEFAULT):
        graphs = cuda_graphs()._replace(record=record)
    runner.record_graphs(graphs, most_sequences, 32, longest_chunk)
    return runner


def test_decodes_are_padded_to_a_recorded_size():
    model, calls = tiny_model("llama", num_hidden_layers=1), []
    llm = triton_llm(model, block_size=4, enforce_eager=True)
    with_graphs(llm, 4, eager_stand_in(calls))
    calls.clear()
    prompts = [random_ids(length, seed=length) for length in (14, 3, 7, 2, 5)]
    lengths = [2, 3, 4, 5, 6]
    results = llm.generate(list(map(as_prompt, prompts)), list(map(greedy, lengths)))
    for prompt, length, result in zip(prompts, lengths, results, strict=True):
        assert result.outputs[0].token_ids == reference_greedy(model, prompt, length).token_ids
    assert calls == [4, 4, 2, 1]  # the prompts, and five decodes at once, ran eagerly


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_drafts_are_replayed_as_decodes_that_share_a_table(family):
    model, calls, prompts = tiny_model(family, num_hidden_layers=1), [], [random_ids(9)] * 2
    expected = reference_greedy(model, prompts[0], 9).token_ids
    options = {"attention_backend": "triton", "device": TRITON_DEVICE, "enforce_eager": True}
    llm = scripted_llm(model, expected, "random", 2, block_size=4, max_num_seqs=2, **options)
    with_graphs(llm, 8, eager_stand_in(calls), longest_chunk=3)
    calls.clear()
    results = llm.generate(list(map(as_prompt, prompts)), greedy(9))
    assert [result.outputs[0].token_ids for result in results] == [expected] * 2
    assert 8 in calls and len(calls) >= len(llm.steps) - 2  # all but the prompts
    assert_accepted_and_rejected(llm)


def test_a_spare_row_writes_nowhere_even_after_a_fuller_step():
    llm = triton_llm(tiny_model("gpt2", n_layer=1), block_size=4, num_blocks=8, enforce_eager=True)
    runner = with_graphs(llm, 4, eager_stand_in([]))
    decodes = [Chunk(Sequence([9], block_table=[block]), 0, 1) for block in (2, 3, 4, 5)]
    runner.run(decodes)
    for array in runner.caches[0]:
        array[:] = torch.nan
    assert len(runner.run(decodes[:3])) == 3
    for array in runner.caches[0]:
        written = ~array.flatten(0, 1).isnan().flatten(1).all(1)
        assert written.nonzero()[:, 0].tolist() == [8, 12, 16]
    assert runner.replays[4]().isfinite().all()


def test_a_replay_that_ignores_its_buffers_is_caught():
    llm = triton_llm(tiny_model("llama", num_hidden_layers=1), enforce_eager=True)
    with pytest.raises(ArithmeticError, match="replay"):
        with_graphs(llm, 4, lambda forward: forward().clone)
    assert not llm.engine.runner.replays


@pytest.mark.skipif(TRITON_DEVICE == "cuda", reason="about machines with no GPU")
class TestWithoutAGpu:
    def run(self, folder, first=""):
        script = f"{first}\nfrom minipaged import LLM, SamplingParams\n"
        script += f"llm = LLM({str(folder)!r}, attention_backend='triton')\n"
        script += "params = SamplingParams(temperature=0, max_tokens=3)\n"
        script += "print(llm.generate('hi', params)[0].outputs[0].token_ids)"
        return run_python("-W", "error::UserWarning", "-c", script, TRITON_INTERPRET="0")

    def test_the_interpreter_is_switched_on(self, tiny_folder):
        run = self.run(tiny_folder)
        expected = generate(harsh_llm(tiny_folder), "hi", greedy(3)).token_ids
        assert run.stdout == f"{expected}\n", run.stderr

    def test_once_triton_is_imported_it_says_what_to_set(self, tiny_folder):
        assert "Set TRITON_INTERPRET=1" in self.run(tiny_folder, "import triton").stderr

    @pytest.mark.exhaustive
    def test_the_gpu_benchmark_at_toy_size(self, tmp_path):
        path = tmp_path / "gpu.json"
        run = run_python("-m", "minipaged.bench.gpu", "--toy", "--json", path, TRITON_INTERPRET="0")
        assert run.returncode == 0, run.stderr
        assert "say nothing about speed" in run.stdout
        report = json.loads(path.read_text())["models"]["toy"]
        assert [case["queries"] for case in report["attention"]] == [1, 16]
        assert len(report["sampling_seconds"]) == 4
        tokens = {row["system"]: row["output_tokens"] for row in report["throughput"]}
        assert tokens["minipaged"] == tokens["hf-padded"] == tokens["hf-continuous"] > 0
