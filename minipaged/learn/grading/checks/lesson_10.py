"""The checks of lesson 10's parts."""

from typing import Any

import torch
from torch import Tensor

from minipaged.learn.grading.check import Check, Draw, Mistake
from minipaged.learn.grading.judge import Case, Wrong


def _rows(draw: Draw) -> Case:
    """No number lies near the middle between two steps, where right answers could differ."""
    group, bits = 1 + draw.up_to_size(), draw.choice([3, 4, 8])
    rows, groups, largest = draw.up_to_size(), draw.up_to_size(), 2 ** (bits - 1) - 1
    numbers = []
    for _ in range(rows * groups):
        inner = [draw.randint(1 - largest, largest - 1) for _ in range(group - 1)]
        steps = [step + draw.choice([-0.25, 0, 0.25]) for step in inner]
        steps.insert(draw.randrange(group), draw.choice([-largest, largest]))
        scale = draw.choice([0, 0.5, 1, 2, 4, 2**-20] if draw.size > 2 else [0.5, 2])
        numbers += [float(step * scale) for step in steps]
    return {"x": torch.tensor(numbers).view(rows, -1), "group": group, "bits": bits}


def _run_quantize(quantize: Any, _: Any, case: Case) -> dict[str, Any]:
    result = quantize(*case.values())
    if not isinstance(result, tuple) or len(result) != 2:
        raise Wrong("It should return a pair: the integers, and then the scales.")
    integers, scales = result
    seen = {"the tensor of integers": integers, "the tensor of scales": scales}
    is_positive = isinstance(scales, Tensor) and bool((scales > 0).all())
    return seen | {'"every scale is above 0"': is_positive, **case}


def _two_predictions(draw: Draw) -> Case:
    shape = draw.up_to_size(), 1 + draw.up_to_size()
    original, rounded = draw.tensor(*shape), draw.tensor(*shape)
    if draw.size > 3 and draw.random() < 0.5:
        original[0, 0] = rounded[0, 0] = -200  # its probability rounds to 0
    return {"original": original, "rounded": rounded}


def _quantized_pair(draw: Draw) -> Case:
    groups, group, largest = draw.up_to_size(), draw.up_to_size(), 127 if draw.size > 2 else 3

    def quantized(rows: int) -> tuple[Tensor, Tensor]:
        integers = [draw.randint(-largest, largest) for _ in range(rows * groups * group)]
        scales = draw.choices([0.5, 1.0, 2.0, 3.0], k=rows * groups)  # no product is rounded
        shape = rows, groups, -1
        return torch.tensor(integers, dtype=torch.int8).view(shape), torch.tensor(scales).view(
            shape
        )

    names = "x", "x_scales", "weight", "weight_scales"
    return dict(
        zip(names, quantized(draw.up_to_size()) + quantized(draw.up_to_size()), strict=True)
    )


CHECKS = {
    "quantize": Check(
        _rows,
        [
            Mistake("The scale comes from the largest *absolute* value.", ".abs()", ""),
            Mistake("Round before you convert: converting cuts the fraction off.", ".round()", ""),
            Mistake("The largest integer is 2 ** (bits - 1) - 1.", "(bits - 1) - 1", "(bits - 1)"),
            Mistake("One of the bits is the sign.", "(bits - 1) - 1", "bits - 1"),
            Mistake("A group of zeros needs a scale above 0.", ".clamp(min=1e-30)", ""),
            Mistake("The integers must have the dtype `torch.int8`.", ".to(torch.int8)", ""),
        ],
        run=_run_quantize,
    ),
    "divergence": Check(
        _two_predictions,
        [
            Mistake(
                "Weigh each token by the *original* model's probability.",
                "log_p.exp() * (log_p - log_q)",
                "log_q.exp() * (log_q - log_p)",
            ),
            Mistake("It is log p minus log q.", "(log_p - log_q)", "(log_q - log_p)"),
            Mistake("*Sum* over the vocabulary.", "terms.sum(", "terms.mean("),
            Mistake("Take the *mean* over the positions.", "position.mean()", "position.sum()"),
            Mistake(
                "A probability can round to 0, whose log is infinite. Use `log_softmax`.",
                ".log_softmax(dim=-1)",
                ".softmax(dim=-1).log()",
            ),
        ],
    ),
    "integer_matmul": Check(
        _quantized_pair,
        [
            Mistake("The products overflow int8. Convert with `.int()` first.", ".int()", ""),
            Mistake("The sums overflow 16 bits. They need 32.", ".int()", ".short()"),
            Mistake("Add up the results of all the groups.", "result +=", "result ="),
            Mistake("The activations' scales are missing.", " * x_scales[:, g]", ""),
            Mistake("The weights' scales are missing.", " * weight_scales[:, g].T", ""),
            Mistake("Each group has scales of its own.", "scales[:, g]", "scales[:, 0]"),
        ],
    ),
}
