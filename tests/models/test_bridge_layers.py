"""The experts, routers and embeddings of a model that runs on Transformers' code."""

import copy

import pytest
import torch
from transformers import AutoConfig

from minipaged.models.bridge.layers import KernelExperts
from support.harness import assert_matches_hf, harsh_llm
from support.tiny import VOCAB_SIZE, random_ids, tiny_model

PROMPTS = [random_ids(length, seed=length) for length in (13, 5)]
SMALL = {"num_experts": 4, "num_local_experts": 4, "n_routed_experts": 4, "num_experts_per_tok": 2}
SMALL |= {"moe_intermediate_size": 20, "shared_expert_intermediate_size": 24, "head_dim": 12}
SMALL |= {"n_group": 1, "topk_group": 1, "pad_token_id": None}


def small(family, **overrides):
    declared = AutoConfig.for_model(family).to_dict()
    return tiny_model(family, **{key: SMALL[key] for key in SMALL if key in declared} | overrides)


def inside(llm):
    return llm.engine.runner.model.hf


def save_in_16_bits(model, folder):
    """The model is rounded too, but not its buffers, and stays in float32."""
    saved = copy.deepcopy(model)
    for parameter, other in zip(model.parameters(), saved.parameters(), strict=True):
        other.data = other.data.bfloat16()
        parameter.data = other.data.float()
    saved.save_pretrained(folder)


@pytest.mark.parametrize(
    ("family", "options", "on_our_kernel"),
    [
        ("qwen2_moe", {}, True),  # with a shared expert
        ("glm4_moe", {}, True),  # with a buffer that biases the router
        ("granitemoe", {}, True),  # saved as two tensors for all
        ("aria_text", {}, True),  # transposed
        ("olmoe", {"hidden_act": "gelu"}, True),
        ("olmoe", {"hidden_act": "relu2"}, False),
        ("minimax_m3_vl_text", {}, False),  # a gate of its own
    ],
)
def test_experts_give_hugging_faces_logits(family, options, on_our_kernel, tmp_path):
    model = small(family, **options)
    save_in_16_bits(model, tmp_path)
    llm = harsh_llm(tmp_path, skip_tokenizer_init=True)
    assert_matches_hf(llm, model, PROMPTS, 6)
    assert any(isinstance(each, KernelExperts) for each in inside(llm).modules()) == on_our_kernel


@pytest.mark.parametrize("activation", ["silu", "relu2"])
def test_an_expert_that_is_not_chosen_is_not_read(activation):
    model = tiny_model("qwen3_moe", hidden_act=activation)
    ours = inside(harsh_llm(model)).model.layers[0].mlp.experts
    own = model.model.layers[0].mlp.experts
    routed = torch.randn(3, 72), torch.tensor([[0, 2], [2, 5], [5, 0]]), torch.rand(3, 2)
    if activation == "silu":
        ours.packed.down.panels[[1, 3, 4, 6]] = float("nan")
    else:
        rows, read = ours.down_proj.rows, []
        ours.down_proj.rows = lambda ids: read.append(ids.tolist()) or rows(ids)
    torch.testing.assert_close(ours(*routed), own(*routed), atol=1e-3, rtol=0)
    assert activation == "silu" or read == [0, 2, 5]


@pytest.mark.parametrize(
    ("family", "router"),
    [("qwen3_moe", "gate"), ("afmoe", "router.gate"), ("qwen2_moe", "shared_expert_gate")],
)
def test_int8_rounds_the_experts_and_no_router(family, router, backend):
    model = small(family, initializer_range=0.05)
    llm = harsh_llm(model, quantization="int8", attention_backend=backend)
    ours, own = inside(llm).model.layers[1].mlp, model.model.layers[1].mlp
    x = torch.randn(5, 72)
    torch.testing.assert_close(ours.get_submodule(router)(x), own.get_submodule(router)(x))
    routed = x, torch.tensor([[0, 3]] * 5), torch.rand(5, 2)
    exact = own.experts(*routed)
    assert 1e-3 < (ours.experts(*routed) - exact).norm() / exact.norm() < 0.03


def test_a_packed_embedding_is_the_tied_head_and_acts_as_its_matrix():
    model = tiny_model("gemma")
    ours = inside(harsh_llm(model))
    weight, own = ours.model.embed_tokens.weight, model.model.embed_tokens.weight
    assert weight is ours.lm_head.weight and weight.dtype == torch.float32
    for use in (lambda w: w[7], lambda w: w[-1], lambda w: w[3, :5], lambda w: 2 * w.T):
        assert torch.equal(use(weight), use(own))
    with pytest.raises(IndexError, match=f"{VOCAB_SIZE} rows"):
        ours.model.embed_tokens(torch.tensor([VOCAB_SIZE]))
