"""Checkpoints that Transformers rearranges as it loads them, which we read one tensor at a time."""

import pytest
import torch
from safetensors.torch import load_file

from minipaged.loading.conversion import to_deferred, to_transformers
from minipaged.loading.pretrained import Pretrained
from minipaged.models.bridge.deferred import Deferred, Recipe, read, read_each
from support.checkpoints import assert_loads_as, edit_weights, rename_weights
from support.harness import harsh_llm
from support.tiny import tiny_model

EXPERT = "model.layers.1.mlp.experts.{}.up_proj.weight"


@pytest.fixture
def model(tmp_path):
    model = tiny_model("qwen3_moe")
    model.save_pretrained(tmp_path)
    return model


def test_a_recipe_gives_what_the_operations_give_and_reads_only_its_part():
    values, reads = torch.randn(4, 6, 2), []

    def leaf(index):
        reader = lambda: reads.append(index) or values[index]  # noqa: E731
        return Deferred(values[index].to("meta"), Recipe(reader))

    def fuse(a, b, c, d):
        return torch.cat([torch.stack([a, b]), torch.stack([c, d])], dim=1)

    fused, expected = fuse(*map(leaf, range(4))), fuse(*values)
    half = fused.bfloat16().transpose(1, 2).chunk(2, dim=2)[1]
    assert reads == []
    assert torch.equal(next(read_each(fused)), expected[0]) and reads == [0, 2]
    assert torch.equal(read(half), expected.mT[..., 6:])  # and not rounded
    assert torch.equal(torch.stack(list(read_each(half))), read(half))
    with pytest.raises(NotImplementedError, match="in place"):
        fused.zero_()


@pytest.mark.parametrize("family", ["mixtral", "gpt_neox", "opt"])
def test_the_same_tensors_as_transformers_loads(family, tmp_path):
    tiny_model(family).bfloat16().save_pretrained(tmp_path)
    pretrained = Pretrained.open(tmp_path, None, False)
    ours, theirs = (
        f(pretrained.checkpoint(), pretrained.config)[0] for f in (to_deferred, to_transformers)
    )
    tensors = {name: read(tensor) for name, tensor in ours.tensors.items()}
    torch.testing.assert_close(tensors, dict(theirs.state_dict()), rtol=0, atol=0)


def test_without_the_bodys_prefix(model, tmp_path):
    rename_weights(tmp_path, lambda name: name.removeprefix("model."))
    assert_loads_as(tmp_path, model)


def test_from_a_pickle_in_inference_mode(model, tmp_path):
    file = tmp_path / "model.safetensors"
    torch.save(load_file(file), tmp_path / "pytorch_model.bin")
    file.unlink()
    with torch.inference_mode():
        assert_loads_as(tmp_path, model)


def test_experts_of_two_dtypes_as_an_adapter_leaves_them(model, tmp_path):
    name, experts = EXPERT.format(0), model.model.layers[1].mlp.experts
    names = [name.replace("up_proj", each) for each in ("gate_proj", "up_proj", "down_proj")]
    edit_weights(tmp_path, lambda all_: all_.update({n: all_[n].bfloat16() for n in names}))
    for stack in (experts.gate_up_proj, experts.down_proj):
        stack.data[0] = stack[0].bfloat16()
    assert_loads_as(tmp_path, model)


@pytest.mark.parametrize(
    ("edit", "problem"),
    [
        (lambda tensors: tensors.pop(EXPERT.format(3)), "Transformers cannot load the checkpoint"),
        (
            lambda tensors: tensors.update({EXPERT.format(3): torch.ones(2, 72)}),
            "Transformers cannot load the checkpoint",
        ),
        (
            lambda tensors: tensors.pop(EXPERT.format(6).replace("up", "down")),
            r"experts\.down_proj' is \(6, 72, 20\); the config says \(7, 72, 20\)",
        ),
        (
            lambda tensors: tensors.update({"lm_head.weight": torch.ones(9, 72)}),
            r"'lm_head\.weight' is \(9, 72\); the config says \(263, 72\)",
        ),
        (
            lambda tensors: tensors.update({EXPERT.format(3): torch.ones(2, dtype=torch.int8)}),
            "quantisation is not supported",
        ),
    ],
)
def test_a_wrong_tensor_is_an_error(model, tmp_path, edit, problem):
    edit_weights(tmp_path, edit)
    with pytest.raises(ValueError, match=problem):
        harsh_llm(tmp_path, skip_tokenizer_init=True)
