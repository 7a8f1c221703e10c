"""The checks of lesson 0's parts."""

import torch

from minipaged.learn.grading.check import Check, Draw, Mistake
from minipaged.learn.grading.checks.tiny_model import generate_in
from minipaged.learn.grading.judge import Case


def _rows(draw: Draw) -> Case:
    hidden = 1 + draw.up_to_size()
    x, eps = draw.tensor(draw.up_to_size(), hidden), draw.choice([1e-5, 0.5, 2.0])
    return {"x": x, "weight": draw.tensor(hidden), "eps": eps}


def _matrices(draw: Draw) -> Case:
    hidden, inner = draw.up_to_size(), draw.up_to_size(per_size=2)
    wide = {"gate": draw.tensor(inner, hidden), "up": draw.tensor(inner, hidden)}
    return {"x": draw.tensor(draw.up_to_size(), hidden), **wide, "down": draw.tensor(hidden, inner)}


def _whole_text(draw: Draw) -> Case:
    tokens, head_size, (heads, kv_heads) = 1 + draw.up_to_size(), draw.up_to_size(), draw.heads()
    k, v = (draw.tensor(tokens, kv_heads, head_size) for _ in "kv")
    q, scale = draw.tensor(tokens, heads, head_size), draw.choice([1.0, 0.5, 0.2])
    return {"q": q, "k": k, "v": v, "scale": scale}


def _heads_to_turn(draw: Draw) -> Case:
    tokens = draw.up_to_size()
    x = draw.tensor(tokens, draw.heads()[0], 2 * draw.up_to_size())
    positions = torch.tensor([draw.up_to_size(0, per_size=4) for _ in range(tokens)])
    return {"x": x, "positions": positions, "theta": draw.choice([100.0, 7.0, 1e4])}


CHECKS = {
    "rms_norm": Check(
        _rows,
        [
            Mistake(
                "Each row has its own mean: take it over the last axis only.",
                "dim=-1, keepdim=True",
                "",
            ),
            Mistake("Take the mean of the squares, not their sum.", ".mean(", ".sum("),
            Mistake(
                "`eps` is added before the square root is taken.",
                "mean_square + eps)",
                "mean_square).add(eps)",
            ),
            Mistake("`eps` is missing.", " + eps", ""),
            Mistake("Multiply the result by `weight`.", " * weight", ""),
            Mistake("Divide by the square root of the mean square.", "torch.sqrt", ""),
        ],
        generate=generate_in(0),
    ),
    "mlp": Check(
        _matrices,
        [
            Mistake("The activation is `F.silu`.", "F.silu", "F.relu"),
            Mistake("The gate's result goes through `F.silu`.", "F.silu", ""),
            Mistake(
                "The activation belongs on `gate`'s result, not on `up`'s.",
                "    gates =",
                "    gate, up = up, gate\n    gates =",
            ),
            Mistake("The two wide rows are multiplied, not added.", "gates * (", "gates + ("),
            Mistake(
                "The activation comes before the two wide rows are multiplied.",
                "gates * (x @ up.T)",
                "F.silu((x @ gate.T) * (x @ up.T))",
            ),
            Mistake("The matrices are stored as [outputs, inputs], so they need `.T`.", ".T", ""),
        ],
        generate=generate_in(0),
    ),
    "grouped_query_attention": Check(
        _whole_text,
        [
            Mistake(
                "A token must not see later tokens: mask their scores.",
                ".masked_fill(is_later, -torch.inf)",
                "",
            ),
            Mistake(
                "A token also sees itself, so the diagonal is not masked.", ".triu(1)", ".triu(0)"
            ),
            Mistake(
                "The mask is the wrong way round: hide the later keys.", ".triu(1)", ".tril(-1)"
            ),
            Mistake(
                "A hidden score is minus infinity. A score of 0 still gets weight.",
                "-torch.inf",
                "0",
            ),
            Mistake("Multiply the scores by `scale`.", " * scale", ""),
            Mistake("Use the `scale` that you are given.", " * scale", " * q.shape[2] ** -0.5"),
            Mistake(
                "Neighbouring query heads share a KV head: it is `head // group`.",
                "head // group",
                "head % k.shape[1]",
            ),
            Mistake("The softmax runs over the keys, which are the last axis.", "dim=-1", "dim=0"),
        ],
        generate=generate_in(0),
    ),
    "rope": Check(
        _heads_to_turn,
        [
            Mistake(
                "Use the `positions` that you are given. They need not start at 0.",
                "positions[:, None, None]",
                "torch.arange(len(x))[:, None, None]",
            ),
            Mistake(
                "It turns the wrong way: check the signs of the sines.",
                "angles.sin()",
                "-angles.sin()",
            ),
            Mistake(
                "The exponent of `theta` is negative, so later pairs turn more slowly.",
                "(-torch.arange",
                "(torch.arange",
            ),
            Mistake(
                "Divide `i` by the number of pairs, not by the head size.",
                "/ pairs)",
                "/ pairs / 2)",
            ),
            Mistake(
                "Pair a number in the first half with one in the second, not with its neighbour.",
                "return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)",
                "a, b = x[..., ::2], x[..., 1::2]\n"
                "    return torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2)",
            ),
        ],
        generate=generate_in(0),
    ),
}
