"""Verdicts on what is in a learner's files: for later lessons, and for `minipaged check`."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from minipaged.learn.course import syllabus
from minipaged.learn.course.attempts import Attempt
from minipaged.learn.course.lesson_files import SOURCES
from minipaged.learn.grading.checker import CHECKER
from minipaged.learn.grading.verdict import Verdict
from minipaged.learn.workbook.folder import Folder, LessonFile, is_workbook

_BEST_FIRST = ["passed", "failed", "not attempted", "skipped"]
_START_LINE = re.compile(r"^course = learn\.start\((?:lesson *= *)?(\d+)", re.MULTILINE)
_PART_CHECK = re.compile(r"course\.check\(.(\w+)")
_EXERCISE_CHECK = re.compile(r"^learn\.check\((\w+)\)", re.MULTILINE)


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
    if any(is_workbook(file.code) for file in files):
        names = set(syllabus.all_tasks())
    elif damaged:  # nothing says which edition it was, and so what it should have answered
        raise damaged[0]
    else:
        names = {name for file in files for name in _names_in(file)}
    if not names:
        raise ValueError(f"{path} has no lessons. Make some: minipaged lessons DIR --workbook")
    results: dict[str, Result] = {}
    for lesson in SOURCES:
        wanted = [name for name in syllabus.tasks(lesson) if name in names]
        results |= results_of(folder, lesson, wanted)
    return results


def grade_file(path: Path) -> dict[str, Result]:
    file, results = LessonFile(path), {}
    if not (names := _names_in(file)):
        raise ValueError(f"{path} defines none of the course's exercises.")
    for name, task in syllabus.all_tasks().items():
        if name in names:
            attempt = file.attempt(name)
            if task.is_exercise and name not in file.names:
                verdict = Verdict("not attempted", "Its function is missing.")
            else:
                verdict = CHECKER.verdict(name, attempt)
            results[name] = Result(task.lesson, verdict, attempt, path.name)
    return results


def _names_in(file: LessonFile) -> set[str]:
    """What the file should answer, whether or not it still has the stub."""
    code = "\n".join(file.code)
    names = file.names & syllabus.all_exercises().keys()
    lessons = {int(number) for number in _START_LINE.findall(code)} & SOURCES.keys()
    if is_workbook(file.code):
        checked = _PART_CHECK.findall(code)
        lessons |= {part.lesson for name, part in syllabus.all_parts().items() if name in checked}
        return names.union(*map(syllabus.tasks, lessons))
    if lessons:
        return names.union(*map(syllabus.exercises, lessons))
    # It is no lesson, so only its own calls say what to grade. An unknown name raises.
    return names | {syllabus.exercise(name).name for name in _EXERCISE_CHECK.findall(code)}
