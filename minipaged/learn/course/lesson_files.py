"""Where the lessons are, and copying them out."""

from collections.abc import Iterator
from pathlib import Path

_PACKAGE = Path(__file__).parents[2]
_IS_CHECKOUT = (_PACKAGE.parent / "pyproject.toml").is_file()
LESSONS = (_PACKAGE.parent if _IS_CHECKOUT else _PACKAGE) / "lessons"
SOURCES = {int(path.name[:2]): path for path in sorted(LESSONS.glob("[0-9][0-9]_*.py"))}


def lesson_path(number: int) -> Path:
    if number not in SOURCES:
        raise ValueError(f"There is no lesson {number!r}.")
    return SOURCES[number]


def shipped_files(*patterns: str) -> dict[str, bytes]:
    paths = sorted(path for pattern in patterns for path in LESSONS.glob(pattern))
    return {path.relative_to(LESSONS).as_posix(): path.read_bytes() for path in paths}


def write_new_files(folder: Path, files: dict[str, bytes]) -> Iterator[tuple[Path, str]]:
    """Yields each file and what became of it. One that exists is never written to."""
    for name, content in files.items():
        target = folder / name
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with target.open("xb") as file:
                file.write(content)
            yield target, "written"
        except FileExistsError:
            is_same = target.is_file() and target.read_bytes() == content
            yield target, "unchanged" if is_same else "kept yours"
