"""How a model's weights are cut. The ranks are threads here, so that every family is cheap."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from minipaged.loading.loader import load_model
from minipaged.loading.pretrained import Pretrained
from minipaged.models.base import ModelShape
from minipaged.models.families import FAMILIES
from minipaged.models.splits import ColumnParallel, PerHead
from minipaged.parallel.shards import Share, load_share
from minipaged.parity import reference_greedy
from minipaged.runner import Runner
from minipaged.sequence import Chunk, Sequence
from minipaged_kernels.cpu import CpuBackend
from minipaged_kernels.reference import ReferenceBackend
from support.harness import harsh_llm
from support.tiny import random_ids, tiny_model

REFERENCE = ReferenceBackend(torch.device("cpu"), torch.float32)


def shares(model, size):
    """Their all-reduce waits for a call from each, so each needs a thread."""
    barrier, parts = threading.Barrier(size, timeout=300), [None] * size

    def share(rank):
        def all_reduce(tensor):
            parts[rank] = tensor.clone()
            barrier.wait()
            tensor.copy_(sum(parts))
            barrier.wait()

        return Share(ModelShape.from_config(model.config), rank, size, all_reduce)

    return [share(rank) for rank in range(size)]


def logits_on_ranks(model, backend, size, prompt, answer=()):
    """After the prompt, and after each token of the answer."""
    pretrained = Pretrained.open(model, None, False)
    runners = [Runner(load_share(pretrained, backend, each), 2, 16) for each in shares(model, size)]
    sequence = Sequence([*prompt, *answer], block_table=[1, 0])
    decodes = [Chunk(sequence, start, start + 1) for start in range(len(prompt), len(sequence))]

    def run(runner):
        return [runner.run([chunk]) for chunk in [Chunk(sequence, 0, len(prompt)), *decodes]]

    with ThreadPoolExecutor(size) as threads:
        steps, *_ = threads.map(run, runners)
    return torch.cat([runners[0].logits(hidden, [len(hidden) - 1]) for hidden in steps])


def with_plan(pretrained, plan):
    return replace(pretrained, definition=pretrained.definition._replace(tensor_parallel_plan=plan))


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize(
    "family", [name for name in FAMILIES if FAMILIES[name].tensor_parallel_plan]
)
def test_the_shares_together_give_hugging_faces_logits(family, size, backend):
    """Three KV heads do not divide between two ranks, nor 100 units among three."""
    biases = {"attention_bias": True, "mlp_bias": True} if family in ("llama", "qwen3") else {}
    sizes = {"n_inner": 100} if family == "gpt2" else {"num_key_value_heads": 3}
    model, prompt = tiny_model(family, **biases, **sizes), random_ids(14)
    ops = CpuBackend() if backend == "cpu" else REFERENCE
    expected = reference_greedy(model, prompt, 12)
    ours = logits_on_ranks(model, ops, size, prompt, expected.token_ids[:-1])
    assert ours.argmax(1).tolist() == expected.token_ids
    torch.testing.assert_close(ours, expected.logits, atol=1e-3, rtol=0)


def test_two_ranks_in_int8():
    """Both shares here are whole groups, so they are rounded as the unsplit matrices are."""
    model = tiny_model("llama", hidden_size=64, num_attention_heads=4, intermediate_size=128)
    prompts = [random_ids(length, seed=length) for length in (9, 14, 3)]

    def first_logits(size, **options):
        backend = harsh_llm(model, **options).engine.runner.backend
        return torch.cat([logits_on_ranks(model, backend, size, prompt) for prompt in prompts])

    exact, whole = first_logits(1), first_logits(1, quantization="int8")
    split = first_logits(2, quantization="int8")
    assert (split - whole).norm() < 0.2 * (whole - exact).norm()


@pytest.mark.parametrize("family", ["gpt2", "qwen3"])
def test_each_rank_holds_half_of_the_layers_weights_and_of_the_heads(family):
    model = tiny_model(family, **{"n_head": 4} if family == "gpt2" else {})
    pretrained = Pretrained.open(model, None, False)

    def matrix_bytes(loaded):
        parts = [getattr(v, "part", v) for layer in loaded.layers for v in vars(layer).values()]
        return sum(p.weight.untyped_storage().nbytes() for p in parts if hasattr(p, "weight"))

    for share in shares(model, 2):
        half = load_share(pretrained, REFERENCE, share)
        assert 2 * matrix_bytes(half) == matrix_bytes(load_model(pretrained, REFERENCE)) > 0
        assert 2 * half.shape.kv_heads == share.shape.kv_heads


@pytest.mark.parametrize("family", ["gpt2", "qwen3"])
def test_any_tensor_that_the_plan_forgets_is_an_error(family):
    model = tiny_model(family, tie_word_embeddings=False)
    pretrained, share = Pretrained.open(model, None, False), shares(model, 2)[0]
    plan = pretrained.definition.tensor_parallel_plan
    assert plan
    for forgotten in plan:
        rest = {name: split for name, split in plan.items() if name != forgotten}
        with pytest.raises(ValueError, match="does not say how") as error:
            load_share(with_plan(pretrained, rest), REFERENCE, share)
        assert repr(forgotten) in str(error.value)


@pytest.mark.parametrize(
    "mistake", [{"norm": ColumnParallel(by="units")}, {"layers.*.mlp.up_proj": PerHead()}], ids=str
)
def test_a_split_of_the_wrong_kind_is_an_error(mistake):
    model = tiny_model("llama")
    pretrained = Pretrained.open(model, None, False)
    plan = pretrained.definition.tensor_parallel_plan | mistake
    with pytest.raises(ValueError, match="cannot be split as"):
        load_share(with_plan(pretrained, plan), REFERENCE, shares(model, 2)[0])


def test_a_model_without_a_plan_is_refused_from_its_config(tmp_path):
    tiny_model("lfm2").config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="'lfm2' cannot be split"):
        harsh_llm(tmp_path, tensor_parallel_size=2, skip_tokenizer_init=True)
