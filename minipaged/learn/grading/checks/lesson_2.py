"""The checks of lesson 2's parts and exercise."""

from typing import Any

import torch
from torch import Tensor

from minipaged.learn.grading.check import Check, Draw, Mistake, call, exercise_check
from minipaged.learn.grading.judge import Case, Wrong


def _prompts(draw: Draw) -> Case:
    return {
        "prompts": [draw.tokens(draw.up_to_size(per_size=2)) for _ in range(1 + draw.up_to_size(0))]
    }


def _mask(draw: Draw) -> Case:
    columns, rows = 1 + draw.up_to_size(), []
    for _ in range(draw.up_to_size()):
        start = draw.randrange(columns)
        end = draw.choice([columns, draw.randint(start + 1, columns)])
        rows.append([int(start <= column < end) for column in range(columns)])
    return {"mask": torch.tensor(rows)}


def _run_positions(positions_of: Any, _: Any, case: Case) -> dict[str, Any]:
    is_pad, seen = case["mask"] == 0, call(positions_of, case)
    result = seen["the result"]
    if isinstance(result, Tensor) and result.shape == is_pad.shape:
        if ((result < 0) | (result >= is_pad.shape[1]))[is_pad].any():
            rule = "A PAD's position must lie between 0 and columns - 1 too"
            raise Wrong(f"{rule}, but the result is {result.tolist()}.")
        seen["the result"] = result.masked_fill(is_pad, 0)
    return {"the result, with 0 for each PAD,": seen.pop("the result"), **seen}


def _after_a_pass(draw: Draw) -> Case:
    mask = _mask(draw)["mask"]
    is_done = torch.tensor([not row[-1] or draw.random() < 0.3 for row in mask.tolist()])
    return {"mask": mask, "chosen": torch.tensor(draw.tokens(len(mask))), "is_done": is_done}


def _lengths(draw: Draw) -> Case:
    users = draw.up_to_size()
    return {
        "prompt_lengths": draw.lengths(users, per_size=3),
        "answer_lengths": draw.lengths(users, per_size=3),
    }


CHECKS = {
    "left_pad": Check(
        _prompts,
        [
            Mistake(
                "The padding goes on the left.",
                "[PAD] * padding + prompt)\n        mask.append([0] * padding + [1] * len(prompt))",
                "prompt + [PAD] * padding)\n        mask.append([1] * len(prompt) + [0] * padding)",
            ),
            Mistake(
                "The mask has 1 for a real token, and 0 for PAD.",
                "torch.tensor(mask)",
                "1 - torch.tensor(mask)",
            ),
            Mistake(
                "A prompt may contain the token 0. Make the mask from the lengths.",
                "[1] * len(prompt)",
                "[int(token != PAD) for token in prompt]",
            ),
            Mistake(
                "The mask is an integer tensor too: `.long()` converts one.",
                "torch.tensor(mask)",
                "torch.tensor(mask).float()",
            ),
        ],
    ),
    "positions_of": Check(
        _mask,
        [
            Mistake(
                "Positions start at 0, but `cumsum` counts the token itself too.",
                "real_so_far - 1",
                "real_so_far",
            ),
            Mistake(
                "Count the real tokens before it, not the columns.",
                "mask.cumsum",
                "torch.ones_like(mask).cumsum",
            ),
            Mistake("Count along each row, which is `dim=1`.", "dim=1", "dim=0"),
        ],
        run=_run_positions,
    ),
    "next_column": Check(
        _after_a_pass,
        [
            Mistake(
                "A user who is done gets a 0 in the mask.",
                "(~is_done).long()",
                "torch.ones_like(chosen)",
            ),
            Mistake("The mask has 1 for those who are *not* done.", "~is_done", "is_done"),
            Mistake(
                "A user who is done is fed PAD.", "torch.where(is_done, PAD, chosen)", "chosen"
            ),
            Mistake(
                "The model may choose the token 0. Make the mask from `is_done`.",
                "~is_done",
                "token_ids != PAD",
            ),
            Mistake(
                "The mask keeps all the earlier columns.",
                "[mask, is_real[:, None]]",
                "[is_real[:, None]]",
            ),
            Mistake("The token ids are a column, [users, 1].", "token_ids[:, None]", "token_ids"),
        ],
    ),
    "pad_cells": exercise_check(
        _lengths,
        [
            Mistake(
                "A finished answer is padded too, until the longest one ends.",
                "    width =",
                "    answer_lengths = [0]\n    width =",
            ),
            Mistake(
                "An answer's last token has no cell, in the longest row or in any other.",
                "max(answer_lengths)",
                "max(answer_lengths) + 1",
            ),
            Mistake(
                "The prompts are padded too, to the longest of them.",
                "    width =",
                "    prompt_lengths = [0] * len(prompt_lengths)\n    width =",
            ),
            Mistake(
                "The longest prompt and the longest answer need not be in the same row.",
                "max(prompt_lengths) + max(answer_lengths)",
                "max(map(sum, zip(prompt_lengths, answer_lengths)))",
            ),
        ],
    ),
}
