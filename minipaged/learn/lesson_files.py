"""Where the lessons are, and copying them out."""

from collections.abc import Iterator
from pathlib import Path

_PACKAGE = Path(__file__).parent.parent
_IS_CHECKOUT = (_PACKAGE.parent / "pyproject.toml").is_file()
LESSONS = (_PACKAGE.parent if _IS_CHECKOUT else _PACKAGE) / "lessons"


def copy_lessons(folder: Path, with_solutions: bool) -> Iterator[tuple[Path, str]]:
    """Yields each file and what became of it. One that exists is never written to."""
    patterns = ["README.md", "*.ipynb", *["solutions/*.py"] * with_solutions]
    for source in sorted(path for pattern in patterns for path in LESSONS.glob(pattern)):
        target, content = folder / source.relative_to(LESSONS), source.read_bytes()
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with target.open("xb") as file:  # not a copy of its mode, which may be read-only
                file.write(content)
            yield target, "written"
        except FileExistsError:
            is_same = target.is_file() and target.read_bytes() == content
            yield target, "unchanged" if is_same else "kept yours"
