"""Judging an attempt at a part. The lesson's own solution is the reference."""

import functools
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from minipaged.learn import syllabus
from minipaged.learn.assembly import Assembly
from minipaged.learn.attempts import Attempt
from minipaged.learn.checking.check import Check, Draw, Mistake, call
from minipaged.learn.checking.compare import bulk, difference
from minipaged.learn.checking.judge import Case, Judge, Trial, observe
from minipaged.learn.syllabus import Part
from minipaged.learn.verdict import Verdict

LARGEST_SIZE = 6
MAX_LINES_IN_A_MODEL = 2_000_000


def judge_part(attempt: Attempt, diagnose: bool = True) -> Verdict:
    """Every other part is the reference's meanwhile, so a failure is this part's own."""
    part = syllabus.all_parts()[attempt.name]
    check, assembly = check_of(part), Assembly({part.name: attempt})
    prepare(part)

    def load() -> dict[str, Any]:
        return vars(assembly.lesson(part.lesson, part.needs_triton))

    if failure := observe(part.name, load, MAX_LINES_IN_A_MODEL).failure:
        return Verdict("failed", failure.message)
    verdict = _judge_of(part).judge(_trial(part, assembly), _mistakes(part) if diagnose else ())
    if verdict.status != "passed" or (generate := check.generate) is None:
        return verdict
    right = _right_tokens(generate)
    outcome = observe(part.name, lambda: {"tokens": generate(assembly)}, MAX_LINES_IN_A_MODEL)
    problem = outcome.failure.message if outcome.failure else None
    if problem := problem or difference("The output", outcome.seen["tokens"], right):
        return Verdict("failed", f"It is right alone, but not inside a tiny model. {problem}")
    return verdict


def prepare(part: Part) -> None:
    """The imports and inputs, which should not count against the learner's time."""
    _judge_of(part)


def check_of(part: Part) -> Check:
    return import_module(f"{__package__}.lesson_{part.lesson}").CHECKS[part.name]


def with_mistake(part: Part, mistake: Mistake) -> Attempt:
    if mistake.old not in part.cell.source:
        raise ValueError(f"The reference for {part.name} no longer has {mistake.old!r}.")
    return as_attempt(part, part.cell.source.replace(mistake.old, mistake.new))


def as_attempt(part: Part, source: str) -> Attempt:
    """With the imports that the lesson's cells would give it."""
    cells = syllabus.tagged(part.lesson, "build", "engine")
    imports = [
        each.source for cell in cells for each in syllabus.statements(cell) if each.is_import
    ]
    return Attempt(part.name, "\n".join([*(i for i in imports if "minipaged" not in i), source]))


@functools.cache
def _reference() -> Assembly:
    return Assembly()


@functools.cache
def _right_tokens(generate: Any) -> Any:
    return generate(_reference())


@functools.cache
def _judge_of(part: Part) -> Judge:
    check, draw, cases = check_of(part), Draw(0), []
    for size in range(1, LARGEST_SIZE + 1):
        draw.size = size
        batch = [check.make_case(draw) for _ in range(check.num_cases // LARGEST_SIZE)]
        cases += sorted(batch, key=bulk)
    return Judge(part.name, cases, _trial(part, _reference()), check.max_lines)


def _trial(part: Part, assembly: Assembly) -> Trial:
    lesson, run = assembly.lesson(part.lesson, part.needs_triton), check_of(part).run
    answer = getattr(lesson, part.name)

    def trial(case: Case) -> dict[str, Any]:
        return run(answer, lesson, case) if run else call(answer, case)

    return trial


def _mistakes(part: Part) -> Iterator[tuple[str, Trial]]:
    for mistake in check_of(part).mistakes:
        yield mistake.hint, _trial(part, Assembly({part.name: with_mistake(part, mistake)}))
