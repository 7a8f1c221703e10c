"""Lesson 10's own cells, and the mechanism that each one teaches."""

import numpy as np
import pytest
import torch

from minipaged import learn
from minipaged.learn.diagrams.formats import number_formats
from minipaged.learn.pictures.rounding_errors import divergences, outliers
from minipaged_kernels.cpu import CpuBackend
from minipaged_kernels.cpu.quantized import PlainIntegerLinear
from support.lesson_cases import make_case

lesson = learn.Course().lesson


@pytest.fixture(scope="module")
def case():
    return make_case("llama", hidden_size=96, intermediate_size=64)


def test_lesson_10s_matmul_is_the_engines():
    torch.manual_seed(0)
    weight, x = torch.randint(-127, 128, (1100, 64)) / 64, torch.randn(3, 64)
    weight[:, ::32] = 127 / 64  # so that the engine's 16-bit scales lose nothing
    engines = CpuBackend(layer=PlainIntegerLinear).linear(weight)(x.numpy())
    ours = lesson(10).integer_linear(weight)(x)
    torch.testing.assert_close(ours, torch.from_numpy(engines), atol=1e-4, rtol=1e-4)
    assert (ours - x @ weight.T).abs().max() > 0.01


def test_lesson_10_rounds_a_copy_of_the_model(case):
    model, jobs, expected = case
    assert lesson(10).generate(model, jobs, lesson(10).rounded_weights(3)).outputs != expected
    assert lesson(5).generate(model, jobs).outputs == expected


def test_the_engine_runs_on_int8_and_gives_the_rounded_models_tokens(case, monkeypatch):
    (model, jobs, _), kernel, types = case, lesson(9).compiled_matmul, []
    monkeypatch.setattr(
        lesson(9), "compiled_matmul", lambda w, x: types.append(w.dtype.type) or kernel(w, x)
    )
    run = lesson(10).generate(model, jobs, lesson(10).int8_linear)
    assert set(types) == {np.int8} and len(types) == len(run.steps) * (4 * model.shape.layers + 1)
    rounded = lesson(10).generate(model, jobs, lesson(10).rounded_weights(8, group=None))
    assert run.outputs == rounded.outputs


def test_w8a8_runs_in_the_engine_whoever_else_is_in_the_pass(case):
    model, jobs, _ = case
    together = lesson(10).generate(model, jobs, lesson(10).integer_linear).outputs
    alone = [lesson(10).generate(model, [job], lesson(10).integer_linear) for job in jobs]
    assert together == [run.outputs[0] for run in alone]


@pytest.mark.parametrize("name", ["int8_linear", "integer_linear"])
def test_a_pass_in_which_nobody_is_ready_gives_the_head_no_rows(name):
    assert getattr(lesson(10), name)(torch.ones(5, 32))(torch.ones(0, 32)).shape == (0, 5)


def test_each_format_is_drawn_with_its_bits():
    tops = [box.get_y() for box in number_formats().axes[0].patches]
    assert [tops.count(top) for top in sorted(set(tops))] == [32, 16, 16, 8, 4]


def test_the_pictures_of_rounding_errors():
    (axes,) = divergences("KL", {"int8": 0.0012, "int4": 0.34}, log=True).axes
    assert [text.get_text() for text in axes.texts] == ["0.0012", "0.34"]
    figure = outliers({"Even": [1, -1, 2, 1], "Spiky": [0.3, -0.6, -127, 0]}, bits=8)
    titles = [axes.get_title("left") for axes in figure.axes]
    assert titles == ["Even: 0% become 0", "Spiky: 50% become 0"]
