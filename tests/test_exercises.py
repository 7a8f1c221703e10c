import json
import math
import runpy

import pytest
import torch
from typer.testing import CliRunner

from minipaged.cli import app
from minipaged.learn import grading
from minipaged.learn.course import LESSONS, lesson_path
from minipaged.learn.exercises import grade
from minipaged.learn.specifications import EXERCISES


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
    ("replicas_needed", lambda u, s, total, fit: math.ceil(u * s / total), "Memory"),
    ("replicas_needed", lambda u, s, total, fit: max(u * s // total, u // fit), "round up"),
    ("heads_per_rank", lambda h, kv, n: [h // n + (r < h % n) for r in range(n)], "together"),
    ("heads_per_rank", lambda h, kv, n: n * [h // kv * (kv // n)], "left over"),
]


@pytest.mark.parametrize("name", EXERCISES)
def test_the_solution_passes(name):
    assert grade(name, runpy.run_path(str(solution_path(name)))[name]) == ("passed", "")
    assert sum(wrong[0] == name for wrong in WRONG) >= 2


@pytest.mark.parametrize(("name", "answer", "hint"), WRONG, ids=[f"{w[0]}-{w[2]}" for w in WRONG])
def test_a_typical_mistake_gets_its_hint(name, answer, hint):
    verdict = grade(name, answer)
    assert verdict.status == "failed" and hint in verdict.hint


@pytest.mark.parametrize("answer", [lambda *_: None, lambda *_: "7", lambda *_: 1 / 0, lambda: 0])
def test_any_other_answer_fails_without_raising(answer):
    assert grade("tokens_fed", answer).status == "failed"


def filled_in(tmp_path, *cells, encoding="utf-8"):
    notebook = json.loads(lesson_path(3).with_suffix(".ipynb").read_bytes())
    notebook["cells"] += [{"cell_type": "code", "source": cell} for cell in cells]
    path = tmp_path / "mine.ipynb"
    path.write_text(json.dumps(notebook), encoding)
    return path


def check(path):
    result = CliRunner().invoke(app, ["check", str(path), "--json"], catch_exceptions=False)
    report = json.loads(result.stdout)
    assert report["passed"] == (result.exit_code == 0)
    return result.exit_code, [each["status"] for each in report["exercises"].values()]


def test_untouched_stubs_fail_the_teachers_check(tmp_path):
    assert check(filled_in(tmp_path)) == (1, ["not attempted"] * 2)


def test_a_filled_in_notebook_passes(tmp_path):
    solutions = (
        solution_path("slot_mapping").read_text().replace("    return", "    print(1)\n    return")
    )
    assert check(filled_in(tmp_path, f"%pip list\n{solutions}", encoding="utf-16")) == (
        0,
        ["passed"] * 2,
    )


def test_answers_that_hang_or_do_not_parse(tmp_path, monkeypatch):
    monkeypatch.setattr(grading, "SECONDS_PER_EXERCISE", 10)
    cells = ["def slot_mapping(*_):\n    while True: pass", "def blocks_to_add(:"]
    hangs, broken = grading.grade_notebook(filled_in(tmp_path, *cells)).values()
    assert hangs.status == broken.status == "failed"
    assert "No result" in hangs.hint and "syntax error" in broken.hint


@pytest.mark.parametrize(
    ("text", "problem"), [("x = 1", "Cannot read"), ('{"cells": []}', "none of")]
)
def test_a_file_that_is_no_lesson(tmp_path, text, problem):
    (tmp_path / "other.ipynb").write_text(text)
    with pytest.raises(ValueError, match=problem):
        grading.grade_notebook(tmp_path / "other.ipynb")
