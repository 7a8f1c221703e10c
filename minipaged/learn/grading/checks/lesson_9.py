"""The checks of lesson 9's parts."""

import functools
from numbers import Real
from typing import Any

import numba
import torch
from torch import Tensor

from minipaged.learn.grading.check import Check, Draw, Mistake, call
from minipaged.learn.grading.judge import Case, Wrong

INPUTS_TO_COMPILE = 6  # compiling takes a second, so the small cases go first


def _a_pass(draw: Draw) -> Case:
    """Powers of two, so that no right answer rounds differently."""
    sizes = [draw.randint(1, 9), draw.randint(1, 9), draw.choice([0.5, 2, 4])]
    return {
        "size": (*sizes, draw.randint(1, 9), draw.randint(1, 9)),
        "machine": (2 ** draw.randint(0, 4), 2 ** draw.randint(0, 2)),
        "chunks": [(draw.up_to_size(0), draw.up_to_size()) for _ in range(draw.up_to_size())],
    }


def _run_pass(pass_seconds: Any, lesson: Any, case: Case) -> dict[str, Any]:
    size, machine = lesson.ModelSize(*case["size"]), lesson.Machine(*case["machine"])
    seconds = pass_seconds(size, machine, case["chunks"])
    return {"the result": float(seconds) if isinstance(seconds, Real) else seconds, **case}


def _weights(draw: Draw, *shape: int) -> Tensor:
    weights = draw.tensor(*shape)
    return (10 * weights).to(torch.int8) if draw.size > 2 and draw.random() < 0.3 else weights


def _matrix(draw: Draw) -> Case:
    weight = _weights(draw, draw.up_to_size(per_size=2), draw.up_to_size())
    return {"weight": weight, "width": draw.up_to_size()}


def _run_pack(pack: Any, _: Any, case: Case) -> dict[str, Any]:
    seen = call(pack, case)
    if isinstance(result := seen["the result"], Tensor) and not result.is_contiguous():
        raise Wrong(
            "The result is only a view: its numbers are still in their old order in memory."
        )
    return seen


def _panels(draw: Draw) -> Case:
    inputs = draw.up_to_size()
    panels = _weights(draw, draw.up_to_size(), inputs, draw.up_to_size())
    return {"panels": panels, "x": draw.tensor(inputs)}


_compiled = functools.cache(numba.njit)


def _run_matvec(packed_matvec: Any, _: Any, case: Case) -> dict[str, Any]:
    """As Python first, where a wrong index raises an error and cannot crash."""
    arrays = [tensor.numpy() for tensor in case.values()]
    result = packed_matvec(*arrays)
    if len(case["x"]) >= INPUTS_TO_COMPILE:
        try:
            result = _compiled(packed_matvec)(*arrays)
        except numba.NumbaError as error:
            reason = next((line for line in str(error).splitlines()[1:] if line), "")
            raise Wrong(f"Numba cannot compile it. Use plain loops over arrays. {reason}") from None
    return {"the result": result if result is None else torch.as_tensor(result), **case}


CHECKS = {
    "pass_seconds": Check(
        _a_pass,
        [
            Mistake(
                "Reading and arithmetic overlap: take the longer of the two times, not their sum.",
                "max(flops / machine.flops_per_second, bytes_read / machine.bytes_per_second)",
                "flops / machine.flops_per_second + bytes_read / machine.bytes_per_second",
            ),
            Mistake("A weight costs 2 FLOPs for each use.", "2 * (size.layer", "(size.layer"),
            Mistake(
                "The head is used once for each sequence, not for each token.",
                "len(chunks)",
                "new_tokens",
            ),
            Mistake(
                "The weights are read once, however many sequences there are.",
                "* size.bytes_per_weight",
                "* size.bytes_per_weight * len(chunks)",
            ),
            Mistake(
                "The head's weights have to be read too.",
                "(size.layer_weights + size.head_weights)",
                "size.layer_weights",
            ),
            Mistake("A new token also sees itself.", "(new + 1)", "(new - 1)"),
            Mistake(
                "A new token does not see the new tokens that come after it.",
                "new * (new + 1) // 2",
                "new * new",
            ),
            Mistake(
                "The new tokens' keys and values are read too.", "stored + new for", "stored for"
            ),
            Mistake(
                "The matrices and attention run one after the other: add their times.",
                "matrices + attention",
                "max(matrices, attention)",
            ),
        ],
        run=_run_pass,
    ),
    "pack": Check(
        _matrix,
        [
            Mistake("End with `.contiguous()`, which moves the numbers.", ".contiguous()", ""),
            Mistake(
                "Reshaping alone keeps the old order. Transpose each panel.",
                "panels.transpose(1, 2)",
                "panels.reshape(-1, inputs, width)",
            ),
            Mistake(
                "If `width` divides the outputs, no rows are missing.",
                "-outputs % width",
                "width - outputs % width",
            ),
            Mistake("Fill the last panel up with rows of zeros.", "0, missing)", "0, 0)"),
            Mistake("The zeros go after the last row.", "0, missing)", "missing, 0)"),
            Mistake("Keep the weights' dtype.", "F.pad(weight,", "F.pad(weight.float(),"),
        ],
        run=_run_pack,
    ),
    "packed_matvec": Check(
        _panels,
        [
            Mistake("Each product is *added* to its lane's total.", "+=", "="),
            Mistake("In step k, every lane uses the same `x[k]`.", "x[k]", "x[lane]"),
            Mistake(
                "The totals must be float32. NumPy's default is float64.", ", np.float32)", ")"
            ),
            Mistake(
                "The totals are float32, even if the panels hold integers.",
                ", np.float32)",
                ", panels.dtype)",
            ),
            Mistake(
                "The axes of `panels` are [count, inputs, width].",
                "panels[panel, k, lane]",
                "panels[panel, lane, k]",
            ),
        ],
        run=_run_matvec,
    ),
}
