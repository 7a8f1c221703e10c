"""Verdicts on what is in a learner's files: for later lessons, and for `minipaged check`."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from minipaged.learn import syllabus
from minipaged.learn.attempts import Attempt
from minipaged.learn.checker import CHECKER
from minipaged.learn.lesson_files import SOURCES
from minipaged.learn.specifications import EXERCISES
from minipaged.learn.verdict import Verdict
from minipaged.learn.workbook.folder import Folder, LessonFile, is_workbook

_BEST_FIRST = ["passed", "failed", "not attempted", "skipped"]


class Result(NamedTuple):
    lesson: int
    verdict: Verdict
    attempt: Attempt | None = None
    where: str = ""  # the name of the file that it is in

    @property
    def passed(self) -> bool:
        return self.verdict.status == "passed"


def results_of(folder: Folder, lesson: int, names: Iterable[str]) -> dict[str, Result]:
    """If a name was attempted in several files, one that passes counts, else the last saved."""
    results = {}
    for name, found in folder.attempts(lesson, names).items():
        tried = [Result(lesson, CHECKER.verdict(name, each.attempt), *each) for each in found]
        tried.append(Result(lesson, CHECKER.verdict(name, None)))
        results[name] = min(tried, key=lambda each: _BEST_FIRST.index(each.verdict.status))
    return results


def grade_folder(path: Path) -> dict[str, Result]:
    folder, files, damaged = Folder(path), [], []
    for lesson in SOURCES:
        for file in folder.files(lesson):
            try:
                files.append(LessonFile(file))
            except ValueError as error:  # `results_of` reports it, under its lesson's names
                damaged.append(error)
    names = {name for file in files for name in _names_in(file)}
    if any(is_workbook(file.code) for file in files):
        names.update(name for lesson in SOURCES for name in _workbook_names(lesson))
    elif damaged:  # nothing says which edition it was, and so what it should have answered
        raise damaged[0]
    if not names:
        raise ValueError(f"{path} has no lessons. Make some: minipaged lessons DIR --workbook")
    results: dict[str, Result] = {}
    for lesson in SOURCES:
        wanted = [name for name, its in _lessons_by_name().items() if its == lesson]
        results |= results_of(folder, lesson, [name for name in wanted if name in names])
    return results


def grade_file(path: Path) -> dict[str, Result]:
    file, results = LessonFile(path), {}
    if not (names := _names_in(file)):
        raise ValueError(f"{path} defines none of the course's exercises.")
    for name, lesson in _lessons_by_name().items():
        if name in names:
            attempt = file.attempt(name)
            verdict = CHECKER.verdict(name, attempt)
            if attempt is None and name in EXERCISES:
                verdict = Verdict("not attempted", "Its function is missing.")
            results[name] = Result(lesson, verdict, attempt, path.name)
    return results


def _names_in(file: LessonFile) -> set[str]:
    """What the file should answer, whether or not it still has the stub."""
    names = {name for each in file.statements for name in each.binds if name in EXERCISES}
    code = "\n".join(file.code)
    started = re.findall(r"^course = learn\.start\((?:lesson *= *)?(\d+)", code, re.MULTILINE)
    lessons = {int(number) for number in started} & SOURCES.keys()
    if is_workbook(file.code):
        checked = re.findall(r"course\.check\(.(\w+)", code)
        lessons |= {part.lesson for part in map(syllabus.all_parts().get, checked) if part}
        return names.union(*map(_workbook_names, lessons))
    if lessons:
        return names.union(*map(syllabus.exercises, lessons))
    lessons = {EXERCISES[name].lesson for name in names}  # the first release had two in each
    return {name for name, exercise in EXERCISES.items() if exercise.lesson in lessons}


def _workbook_names(lesson: int) -> list[str]:
    return [*syllabus.parts(lesson), *syllabus.exercises(lesson)]


def _lessons_by_name() -> dict[str, int]:
    parts = {name: part.lesson for name, part in syllabus.all_parts().items()}
    return parts | {name: exercise.lesson for name, exercise in EXERCISES.items()}
