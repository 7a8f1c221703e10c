"""The checks of lesson 12's parts."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from minipaged.learn.course.assembly import Assembly
from minipaged.learn.grading.check import Check, Draw, Mistake
from minipaged.learn.grading.checks.doubles import Memory, Pool, Sequence, draw_block_size
from minipaged.learn.grading.checks.tiny_model import JOBS, tiny_model
from minipaged.learn.grading.judge import Case
from minipaged.sequence import blocks_for

VOCABULARY = 3  # so that n-grams recur, and a guess is often right by chance


@dataclass
class Chooser:
    """Like a sampler's, its choice can depend on the tokens that it is given."""

    is_greedy: bool

    def __call__(self, logits: Tensor, token_ids: list[int]) -> int:
        shift = 0 if self.is_greedy else len(token_ids) + token_ids[-1]
        return (int(logits.argmax()) + shift) % VOCABULARY

    def __repr__(self) -> str:
        shifted = f"(argmax + len(token_ids) + token_ids[-1]) % {VOCABULARY}"
        return "greedy" if self.is_greedy else f"a chooser that gives {shifted}"


def _text(draw: Draw) -> Case:
    token_ids = draw.choices(range(VOCABULARY), k=draw.up_to_size(per_size=3))
    return {"token_ids": token_ids, "longest": draw.randint(1, 4), "count": draw.randint(1, 4)}


def _pass(draw: Draw) -> Case:
    known = draw.choices(range(VOCABULARY), k=draw.up_to_size())
    best = draw.choices(range(VOCABULARY), k=draw.up_to_size())
    logits, choose = torch.eye(VOCABULARY)[best], Chooser(draw.size < 3 or draw.random() < 0.3)
    draft: list[int] = []
    for row in logits[:-1]:
        is_right = draw.random() < 0.7
        draft.append(choose(row, known + draft) if is_right else draw.randrange(VOCABULARY))
    return {"logits": logits, "token_ids": known, "draft": draft, "choose": choose}


def _after_a_pass(draw: Draw) -> Case:
    known, draft = draw.tokens(draw.up_to_size()), draw.tokens(draw.up_to_size(0, per_size=2))
    accepted = draw.choice([len(draft), draw.randint(0, len(draft))])
    last = (draft[accepted] + 1) % 10 if accepted < len(draft) else draw.randrange(10)
    length, block_size = len(known + draft), draw_block_size(draw)
    num_blocks = blocks_for(length, block_size) + draw.randint(0, 1)
    table = draw.sample(range(num_blocks), blocks_for(length, block_size))
    return {
        "sequence": Sequence("A", known + draft, length, table, shows_tokens=True),
        "draft_length": len(draft),
        "new_tokens": [*draft[:accepted], last],
        "memory": Memory(Pool.around(num_blocks, table), block_size),
    }


def _run_roll_back(roll_back: Any, _: Any, case: Case) -> dict[str, Any]:
    roll_back(*case.values())  # whatever it returns is not used
    return case


def _speculate_with_preemption(assembly: Assembly) -> Any:
    lesson = assembly.lesson(12)
    propose = partial(lesson.look_up_draft, longest=2, count=3)
    return lesson.generate(tiny_model(assembly), JOBS, propose, lesson.greedy, 6, 8, 3).outputs


CHECKS = {
    "look_up_draft": Check(
        _text,
        [
            Mistake("Try the *longest* ending first.", "longest, 0, -1", "1, longest + 1"),
            Mistake("Go down to an ending of one token.", "longest, 0, -1", "longest, 1, -1"),
            Mistake("An ending of `longest` tokens counts too.", "(longest, 0", "(longest - 1, 0"),
            Mistake(
                "If the longest ending is new, try shorter ones.",
                "range(longest, 0, -1)",
                "[longest]",
            ),
            Mistake("Of several earlier places, take the *latest*.", "reversed(", "list("),
            Mistake(
                "The ending always matches itself. Look only at places that start before it.",
                "len(token_ids) - n)",
                "len(token_ids) - n + 1)",
            ),
            Mistake(
                "An earlier place may overlap the ending.",
                "len(token_ids) - n)",
                "len(token_ids) - 2 * n + 1)",
            ),
            Mistake(
                "A match may start at position 0.",
                "range(len(token_ids)",
                "range(1, len(token_ids)",
            ),
            Mistake(
                "The draft is what *follows* the match, so it begins at `start + n`.",
                "start + n : start + n + count",
                "start : start + count",
            ),
            Mistake("Return at most `count` tokens.", " start + n + count]", "]"),
            Mistake("With no match, return an empty list.", "return []", "return None"),
        ],
        generate=_speculate_with_preemption,
        num_cases=600,
    ),
    "verify": Check(
        _pass,
        [
            Mistake("Stop after the first token that differs from the draft.", "break", "pass"),
            Mistake(
                "The first token that differs from the draft is right too. Keep it.",
                "break",
                "return new_tokens[:-1]",
            ),
            Mistake(
                "If the whole draft is accepted, the last row gives one token more.",
                "enumerate(logits)",
                "enumerate(logits[:-1])",
            ),
            Mistake(
                "Choose with `choose`, since the request may sample.",
                "choose(row, token_ids + new_tokens)",
                "int(row.argmax())",
            ),
            Mistake(
                "Give the chooser the tokens accepted so far too, after the known ones.",
                "token_ids + new_tokens",
                "token_ids",
            ),
            Mistake(
                "The chooser gets only the tokens *before* its row's choice.",
                "token_ids + new_tokens",
                "token_ids + draft",
            ),
            Mistake(
                "The last row has no draft token to be compared with.",
                "index < len(draft) and ",
                "",
            ),
        ],
        generate=_speculate_with_preemption,
        num_cases=300,
    ),
    "roll_back": Check(
        _after_a_pass,
        [
            Mistake(
                "The draft may be empty, and `[:-0]` keeps nothing.",
                "[:num_known]",
                "[:-draft_length]",
            ),
            Mistake("Take the draft off before you append the new tokens.", "[:num_known]", ""),
            Mistake(
                "The newest token has not been through the model, so it is not computed.",
                "len(sequence.token_ids) - 1",
                "len(sequence.token_ids)",
            ),
            Mistake(
                "The accepted tokens have been through the model, so they are computed.",
                "len(sequence.token_ids) - 1",
                "num_known",
            ),
            Mistake(
                "Set `num_computed`, which still counts the rejected tokens.",
                "sequence.num_computed = ",
                "",
            ),
            Mistake("Round the number of blocks *up*.", " + memory.block_size - 1)", ")"),
            Mistake(
                "Keep the newest token's block too.",
                "needed = (len(sequence.token_ids)",
                "needed = (sequence.num_computed",
            ),
            Mistake("A long draft may have taken several blocks.", "while len", "if len"),
            Mistake(
                "A block that leaves the table must go back to the pool.", "memory.pool.free(", "("
            ),
            Mistake("Free blocks from the *end* of the table.", ".pop()", ".pop(0)"),
        ],
        run=_run_roll_back,
        generate=_speculate_with_preemption,
        num_cases=400,
    ),
}
