"""The short exercises, and grading them in single notebooks, the first release's included."""

import ast
import functools
import json
import math
import runpy

import pytest
import torch
from typer.testing import CliRunner

from minipaged import learn
from minipaged.cli import app
from minipaged.learn.checking.compare import difference
from minipaged.learn.exercises import grade
from minipaged.learn.lesson_files import LESSONS, lesson_path
from minipaged.learn.specifications import EXERCISES
from minipaged.learn.workbook.progress import grade_file
from support.harness import ROOT
from support.mutation import mutants


def solution_path(name):
    return LESSONS / "solutions" / lesson_path(EXERCISES[name].lesson).name


def skip_what_does_not_fit(needs, budget):
    counts = []
    for need in needs:
        counts.append(need if need <= budget else 0)
        budget -= counts[-1]
    return counts


def evict(order, free, needed):
    count = 0
    while free < needed and count < len(order):
        free, count = free + order[count], count + 1
    return count


def blend(a, out_a, b, out_b):
    return a / (a + b) * out_a + b / (a + b) * out_b


def alike(a, b):
    return next((i for i, token in enumerate(a) if b[i : i + 1] != [token]), len(a))


def is_last(mask):
    return torch.arange(mask.shape[1]) == mask.shape[1] - 1


def piece(slots):
    return 2 ** math.ceil(math.log2(slots))


WRONG = [
    ("tokens_fed", lambda p, n, c: p + n if c else sum(range(p, p + n)), "never fed"),
    ("tokens_fed", lambda p, n, c: p + n - 1 if c else p * n, "grows"),
    ("worst_case_users", lambda m, w, c, a, h, d, b: (m - w) // (c * a * h * d * b), "factor of 2"),
    ("worst_case_users", lambda m, w, c, a, h, d, b: m // (2 * c * a * h * d * b), "weights"),
    ("pad_cells", lambda p, a: len(p) * max(p) - sum(p), "finished answer"),
    (
        "pad_cells",
        lambda p, a: len(p) * max(map(sum, zip(p, a, strict=True))) - sum(p + a),
        "same row",
    ),
    ("last_logits", lambda logits, mask: logits[:, -1, :], "last column"),
    ("last_logits", lambda x, mask: x[torch.arange(len(x)), mask.sum(-1)], "n - 1"),
    ("slot_mapping", lambda t, a, b, n: [p // n * n + p % n for p in range(a, b)], "logical"),
    ("slot_mapping", lambda t, a, b, n: [t[p // n] * n + p % n for p in range(b - a)], "chunk"),
    ("blocks_to_add", lambda held, known, n: max(known // n - held, 0), "round up"),
    ("blocks_to_add", lambda held, known, n: max(known // n + 1 - held, 0), "exactly"),
    ("merge_halves", lambda ba, ta, oa, bb, tb, ob: blend(ta, oa, tb, ob), "relative"),
    (
        "merge_halves",
        lambda a, ta, oa, b, tb, ob: blend(ta * a.exp(), oa, tb * b.exp(), ob),
        "overflows",
    ),
    ("blocks_in_window", lambda t, p, n, w: t[max(p - w, 0) // n : p // n + 1], "token itself"),
    (
        "blocks_in_window",
        lambda t, p, n, w: [*range(max(p + 1 - w, 0) // n, p // n + 1)],
        "logical",
    ),
    ("split_budget", skip_what_does_not_fit, "split, not skipped"),
    ("split_budget", lambda needs, budget: [min(n, budget) for n in needs], "whole step"),
    ("count_victims", evict, "youngest"),
    ("count_victims", lambda held, free, needed: evict(held[::-1], 0, needed), "already free"),
    ("blocks_held", lambda p, answers, n: sum(-(-(p + a) // n) for a in answers), "held once"),
    ("blocks_held", lambda p, answers, n: -(-p // n) + sum(-(-a // n) for a in answers), "copied"),
    ("cached_tokens", lambda p, e, n: alike(p, e) // n * n, "last token"),
    ("cached_tokens", lambda p, e, n: alike(p[:-1], e), "whole blocks"),
    ("learned_guess", lambda past, pc: past[math.ceil(len(past) * pc / 100) - 1], "sort"),
    ("learned_guess", lambda past, pc: sorted(past)[int(len(past) * pc / 100) - 1], "up"),
    ("buddy_waste", lambda p, a, g, c: (g - a, piece(p + g) - (p + g)), "context"),
    (
        "buddy_waste",
        lambda p, a, g, c: (piece(r := min(p + g, c)) - p - a, piece(r) - r),
        "rounding",
    ),
    ("replicas_needed", lambda u, s, total, fit: math.ceil(u / (total // s)), "Memory"),
    ("replicas_needed", lambda u, s, total, fit: max(u // (total // s), u // fit), "round up"),
    ("replicas_needed", lambda u, s, total, fit: math.ceil(max(u * s / total, u / fit)), "split"),
    ("heads_per_rank", lambda h, kv, n: [h // n + (r < h % n) for r in range(n)], "together"),
    ("heads_per_rank", lambda h, kv, n: n * [h // kv * (kv // n)], "left over"),
    ("tokens_fed", lambda p, n, c: p + n - 1 if c else sum(range(p + 1, p + n + 1)), "alone"),
    ("worst_case_users", lambda m, w, c, a, h, d, b: (m - w) // (2 * c * a * h * d), "bytes"),
    ("pad_cells", lambda p, a: sum(max(a) - each for each in a), "prompts are padded"),
    ("last_logits", lambda x, mask: x[:, int(mask.any(0).sum()) - 1], "own length"),
    ("slot_mapping", lambda t, a, b, n: [p % n + t[p // n] for p in range(a, b)], "times"),
    ("slot_mapping", lambda t, a, b, n: [t[p // 4] * 4 + p % 4 for p in range(a, b)], "block_size"),
    ("blocks_to_add", lambda held, known, n: math.ceil(known / n) - held, "not fewer"),
    ("merge_halves", lambda a, ta, oa, b, tb, ob: blend(ta, oa, tb * (b - a).exp(), ob), "larger"),
    ("blocks_in_window", lambda t, p, n, w: t[: p // n + 1], "before the window"),
    ("split_budget", lambda needs, b: [*filter(None, RIGHT["split_budget"](needs, b))], "get 0"),
    ("count_victims", lambda held, free, needed: evict(held[::-1], free - 1, needed), "Exactly"),
    ("blocks_held", lambda p, answers, n: p // n + sum(-(-a // n) for a in answers), "also hold"),
    ("cached_tokens", lambda p, e, n: alike(p[:-1], e[:-1]) // n * n, "should be"),
    ("learned_guess", lambda past, pc: sorted(past)[math.ceil(len(past) * pc / 100)], "n - 1"),
    (
        "buddy_waste",
        lambda p, a, g, c: ((r := min(p + g, c)) - p - a, 2 ** r.bit_length() - r),
        "already a power",
    ),
    ("learned_guess", lambda p, pc: sorted(p)[math.ceil(len(p) * (pc / 100)) - 1], "not exact"),
    ("heads_per_rank", lambda h, kv, n: [len(range(r, kv, n)) for r in range(n)], "query heads"),
]

RIGHT = {  # in another style than the solutions'
    "tokens_fed": lambda p, n, c: sum(1 if c and i else p + i for i in range(n)),
    "worst_case_users": lambda m, w, *rest: math.floor((m - w) / (2 * math.prod(rest))),
    "pad_cells": lambda p, a: sum(max(p) + max(a) - x - y for x, y in zip(p, a, strict=True)),
    "last_logits": lambda x, mask: (x * (mask - mask.roll(-1, 1) * ~is_last(mask))[..., None]).sum(
        1
    ),
    "slot_mapping": lambda t, a, b, n: (torch.tensor(t)[:, None] * n + torch.arange(n)).flatten()[
        a:b
    ],
    "blocks_to_add": lambda held, known, n: float(max(math.ceil(known / n), held) - held),
    "merge_halves": lambda a, ta, oa, b, tb, ob: oa.lerp(ob, (b - a + (tb / ta).log()).sigmoid()),
    "blocks_in_window": lambda t, p, n, w: [
        b for i, b in enumerate(t) if p - w + 1 - n < i * n <= p
    ],
    "split_budget": lambda needs, b: [
        max(0, min(n, b - sum(needs[:i]))) for i, n in enumerate(needs)
    ],
    "count_victims": lambda held, free, needed: evict(held[::-1], free, needed),
    "blocks_held": lambda p, answers, n: (
        p // n + sum(math.ceil((p + a) / n) - p // n for a in answers)
    ),
    "cached_tokens": lambda p, e, n: alike(p[:-1], e) // n * n,
    "learned_guess": lambda past, pc: next(
        n for i, n in enumerate(sorted(past), 1) if 100 * i >= pc * len(past)
    ),
    "buddy_waste": lambda p, a, g, c: [(r := min(p + g, c)) - p - a, piece(r) - r],
    "replicas_needed": lambda u, s, total, fit: max(-(-u // (total // s)), -(-u // fit)),
    "heads_per_rank": lambda h, kv, n: [x.numel() for x in torch.ones(kv, h // kv).tensor_split(n)],
}
# Mutants that are right too, by a piece of their changed line.
EQUIVALENT = {}


@pytest.mark.parametrize("name", EXERCISES)
def test_a_right_answer_passes_in_either_style(name):
    assert grade(name, runpy.run_path(str(solution_path(name)))[name]) == ("passed", "")
    assert grade(name, RIGHT[name]) == ("passed", "")
    assert sum(wrong[0] == name for wrong in WRONG) >= 3


@pytest.mark.parametrize("name", EXERCISES)
def test_no_wrong_mutant_survives(name):
    text = solution_path(name).read_text()
    (solution,) = (node for node in ast.parse(text).body if getattr(node, "name", "") == name)
    changes, equivalent, survivors = mutants(ast.unparse(solution)), EQUIVALENT.get(name, []), []
    for change, source in changes.items():
        scope = {"torch": torch, "Tensor": torch.Tensor}
        exec(source, scope)
        survivors += [change] * (grade(name, scope[name]).status == "passed")
    assert len(changes) > len(survivors)
    assert [each for each in survivors if not any(text in each for text in equivalent)] == []
    assert all(any(text in each for each in survivors) for text in equivalent)


@pytest.mark.parametrize("name", EXERCISES)
def test_calling_the_reference_is_not_a_pass(name):
    specification = EXERCISES[name].specification
    solution = runpy.run_path(str(solution_path(name)))[name]
    direct = [specification, functools.partial(specification)]
    for answer in [*direct, lambda *case: specification(*case), lambda *case: solution(*case)]:
        assert "Write it yourself" in grade(name, answer).hint


@pytest.mark.parametrize(("name", "answer", "hint"), WRONG, ids=[f"{w[0]}-{w[2]}" for w in WRONG])
def test_a_typical_mistake_gets_its_hint(name, answer, hint):
    verdict = grade(name, answer)
    assert verdict.status == "failed" and hint in verdict.hint


def for_ever(*_):
    while True:
        try:
            int("x")
        except Exception:
            continue


@pytest.mark.parametrize(
    "answer", [lambda *_: None, lambda *_: "7", lambda *_: 1 / 0, lambda: 0, exit, for_ever, 7]
)
def test_any_other_answer_fails_without_raising(answer):
    assert grade("tokens_fed", answer).status == "failed"


def test_in_a_lesson_an_answer_may_be_a_partial(capsys):
    answer = functools.partial(RIGHT["pad_cells"])
    exec("learn.check(pad_cells)", {"learn": learn, "pad_cells": answer})
    assert capsys.readouterr().out == "pad_cells: passed.\n"


def test_the_hint_for_a_large_tensor_names_a_number_that_differs():
    ours, right = torch.zeros(2, 6, 6).unbind()
    ours[4, 1] = 3
    assert difference("x", ours, right) == "x[4, 1] is 3, but should be 0 (1 of 36 numbers differ)."


def filled_in(tmp_path, *cells, encoding="utf-8"):
    """Lesson 3's notebook as the first release had it, with some cells added."""
    notebook = json.loads((ROOT / "tests/release/stored/03_block_tables.ipynb").read_bytes())
    notebook["cells"] += [{"cell_type": "code", "source": cell} for cell in cells]
    path = tmp_path / "03_mine.ipynb"
    path.write_text(json.dumps(notebook), encoding)
    return path


def check(path):
    result = CliRunner().invoke(app, ["check", str(path), "--json"], catch_exceptions=False)
    report = json.loads(result.stdout)
    assert report["passed"] == (result.exit_code == 0)
    return result.exit_code, [each["status"] for each in report["exercises"].values()]


def test_untouched_stubs_fail_the_teachers_check(tmp_path):
    assert check(filled_in(tmp_path)) == check(tmp_path) == (1, ["not attempted"] * 2)


def test_a_filled_in_notebook_passes(tmp_path):
    solutions = (
        solution_path("slot_mapping").read_text().replace("    return", "    print(1)\n    return")
    )
    path = filled_in(tmp_path, f"%pip list\n{solutions}", encoding="utf-16")
    assert check(path) == check(tmp_path) == (0, ["passed"] * 2)


def test_answers_may_use_the_notebooks_functions_and_a_top_level_partial(tmp_path):
    cells = [
        "def slot_mapping(t, a, b, n):\n    return slots_of(t, torch.arange(a, b), n)",
        "at_least_0 = partial(max, 0)",
        "blocks_to_add = lambda held, known, n: at_least_0(-(-known // n) - held)",
    ]
    assert check(filled_in(tmp_path, *cells)) == (0, ["passed"] * 2)


def test_answers_that_hang_or_do_not_parse(tmp_path):
    cells = ["def slot_mapping(*_):\n    while True: pass", "def blocks_to_add(:"]
    hangs, broken = (each.verdict for each in grade_file(filled_in(tmp_path, *cells)).values())
    assert hangs.status == broken.status == "failed"
    assert "never ends" in hangs.hint and "syntax error" in broken.hint


def test_in_the_worked_edition_only_the_exercise_is_graded():
    results = grade_file(lesson_path(2).with_suffix(".ipynb"))
    assert {name: each.verdict.status for name, each in results.items()} == {
        "pad_cells": "not attempted"
    }


@pytest.mark.parametrize(
    ("text", "problem"), [("x = 1", "Cannot read"), ('{"cells": []}', "none of")]
)
def test_a_file_that_is_no_lesson(tmp_path, text, problem):
    (tmp_path / "other.ipynb").write_text(text)
    with pytest.raises(ValueError, match=problem):
        grade_file(tmp_path / "other.ipynb")
