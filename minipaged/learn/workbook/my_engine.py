"""Writing `my_engine/`: the learner's parts and the code around them, as a plain package."""

import ast
import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path

from minipaged.learn.course import syllabus
from minipaged.learn.course.cells import Cell
from minipaged.learn.course.lesson_files import LESSONS, SOURCES
from minipaged.learn.course.statements import Statement, statements_of
from minipaged.learn.workbook import FORMAT, require_known_format
from minipaged.learn.workbook.folder import write_atomically
from minipaged.learn.workbook.progress import Result

FIRST_WHOLE_ENGINE = 5  # the lesson after which it can run
MANIFEST = ".written.json"  # a digest of each file as we wrote it, to tell if it has been edited


def last_lesson_in(package: Path) -> int | None:
    written = _manifest(package)
    return max((n for n in SOURCES if f"{_module_name(n, False)}.py" in written), default=None)


def write_package(package: Path, last_lesson: int, results: Mapping[str, Result]) -> list[Path]:
    """Returns the files that the learner has edited. They are left as they are."""
    package.mkdir(exist_ok=True)
    written, kept = _manifest(package), []
    for name, text in package_files(last_lesson, results).items():
        path, digest = package / name, _digest(text.encode())
        if path.exists() and _digest(path.read_bytes()) not in (digest, written.get(name)):
            kept.append(path)
        else:
            write_atomically(path, text)
            written[name] = digest
    write_atomically(package / MANIFEST, json.dumps({"format": FORMAT, "files": written}, indent=1))
    return kept


def package_files(last_lesson: int, results: Mapping[str, Result]) -> dict[str, str]:
    stand_ins = [name for name, result in results.items() if not result.passed]
    files = {
        "__init__.py": (
            '"""An LLM serving engine, paged and continuously batched. See `__main__.py`."""\n\n'
            "# Parts in which the course's reference code stands in for yours.\n"
            f"STAND_INS = {json.dumps(stand_ins)}\n"
        ),
        "__main__.py": (LESSONS / "my_engine_main.py").read_text(encoding="utf-8"),
    }
    for lesson in (lesson for lesson in SOURCES if lesson <= last_lesson):
        for triton in (False, True):
            tagged = syllabus.tagged(lesson, "engine", "part")
            if cells := [cell for cell in tagged if ("triton" in cell.tags) == triton]:
                files[f"{_module_name(lesson, triton)}.py"] = _module(lesson, cells, results)
    return files


def _module_name(lesson: int, triton: bool) -> str:
    return SOURCES[lesson].stem[3:] + ("_triton" if triton else "")


def _module(lesson: int, cells: list[Cell], results: Mapping[str, Result]) -> str:
    parts = {part.cell: name for name, part in syllabus.parts(lesson).items()}
    imports = _imports_by_name(lesson)
    # What each name stands for so far: an import, a helper's fingerprint, or the engine's own.
    meanings = dict.fromkeys(syllabus.engine_names(), "") | imports
    pieces = []
    for cell in cells:
        result = results[parts[cell]] if cell in parts else None
        if result is None:
            pieces.append(cell.source)
        elif result.passed and result.attempt:
            source = _without_clashes(parts[cell], result.attempt.source, meanings, imports)
            pieces.append(f"# Yours.\n{source}")
        else:
            status = result.verdict.status
            pieces.append(f"# The reference's, since yours is: {status}.\n{cell.source}")

    body = "\n\n\n".join(pieces)
    statements = statements_of([body])
    defined = {name for each in statements for name in each.binds}
    needed = sorted({name for each in statements for name in each.reads} - defined)
    lines = sorted({imports[name] for name in needed if name in imports}, key=_import_order)
    for name in needed:
        if name in syllabus.engine_names():
            its_lesson, cell = syllabus.engine_names()[name]
            lines.append(f"from .{_module_name(its_lesson, 'triton' in cell.tags)} import {name}")
    title = syllabus.cells(lesson)[0].source.split("\n")[0].lstrip("# ")
    return f'"""{title}."""\n\n{_merged(lines)}\n\n\n{body}\n'


def _without_clashes(
    part: str, source: str, meanings: dict[str, str], imports: dict[str, str]
) -> str:
    """Its imports move to `imports`. A helper whose name is taken in this module is renamed."""
    kept, new_names = [], {}
    for statement in statements_of([source]):
        own_imports = _split_import(statement)
        is_written = {meanings.get(name) for name in statement.binds} == {statement.fingerprint}
        for name in sorted(statement.binds - {part, "*"}):
            meaning = own_imports.get(name, statement.fingerprint)
            if name not in new_names:
                is_taken = meanings.setdefault(name, meaning) != meaning
                new_names[name] = f"{name}_of_{part}" if is_taken else name
            if name in own_imports:
                renamed = f"{meaning.split(' as ')[0]} as {new_names[name]}"
                imports[new_names[name]] = meaning if new_names[name] == name else renamed
        if not own_imports and not is_written:  # two parts may share a helper
            kept.append(statement.source)
    source = "\n\n\n".join(kept)
    for name, new_name in new_names.items():
        source = re.sub(rf"(?<![\w.]){name}\b", new_name, source)
    return source


def _imports_by_name(lesson: int) -> dict[str, str]:
    imports = dict(syllabus.TRITON_IMPORTS)
    for cell in syllabus.tagged(lesson, "build"):
        for statement in syllabus.statements(cell):
            imports |= _split_import(statement) if "minipaged" not in statement.source else {}
    return imports


def _split_import(statement: Statement) -> dict[str, str]:
    """One import for each name that the statement binds."""
    node = statement.node
    if not isinstance(node, ast.Import | ast.ImportFrom) or "*" in statement.binds:
        return {}
    start = f"from {node.module} import" if isinstance(node, ast.ImportFrom) else "import"
    return {a.asname or a.name.split(".")[0]: f"{start} {ast.unparse(a)}" for a in node.names}


def _import_order(line: str) -> tuple[bool, str]:
    return line.startswith("from"), line


def _merged(lines: list[str]) -> str:
    """`from a import b` and `from a import c` become one line."""
    names: dict[str, list[str]] = {}
    for line in lines:
        start, separator, name = line.partition(" import ")
        names.setdefault(start + separator, []).append(name)
    return "\n".join(start + ", ".join(each) for start, each in names.items())


def _manifest(package: Path) -> dict[str, str]:
    try:
        manifest = json.loads((package / MANIFEST).read_bytes())
        version = manifest["format"]
    except (OSError, ValueError, LookupError, TypeError):  # then every file counts as edited
        return {}
    require_known_format(version, package / MANIFEST)
    return manifest["files"]


def _digest(content: bytes) -> str:
    # Git and Windows may change the line ends of a file that nobody edited.
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()
