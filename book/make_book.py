"""Build the book from the committed notebooks and docs, running no model: `make book`.

The pages are copied to a temporary folder, in the repository's own layout so that their links keep
working, and Sphinx builds that. Any warning, such as a link to nowhere, fails the build.
"""

import json
import re
import shutil
import sys
import tempfile
from pathlib import Path

from sphinx.cmd.build import build_main

from minipaged.learn.course.lesson_files import SOURCES
from minipaged.learn.workbook.edition import as_notebook, workbook_cells

ROOT = Path(__file__).resolve().parent.parent
LINK = re.compile(r"(?<=\]\()[\w./-]+(?=\))")  # to a file or a folder, in Markdown

Pages = dict[str, str]  # each file's path and text


def gather_pages() -> Pages:
    pages = {"index.md": read("README.md")}
    manual = re.findall(
        r"^\| \[.*?\]\(((?:docs/|kernels/|CHANGELOG).*?)\)", pages["index.md"], re.MULTILINE
    )
    pages |= {path: read(path) for path in manual}
    pages["lessons/README.md"], terms = read("lessons/README.md").split("## Glossary\n")
    pages["glossary.md"] = glossary(terms)
    for page in list(pages):
        pages[page], folders = link_to_code(page, pages[page])
        pages |= {code_page(folder): listing(folder) for folder in folders}
    pages |= lesson_pages()

    lessons = [f"lessons/{source.stem}" for source in SOURCES.values()]
    pages["index.md"] += contents(
        "The course", ["Start here <lessons/README>", *lessons, "glossary"]
    )
    pages["index.md"] += contents("The manual", manual)
    return pages


def read(path: str | Path) -> str:
    return (ROOT / path).read_text(encoding="utf-8")


def contents(caption: str, pages: list[str]) -> str:
    return "\n".join(["\n```{toctree}", ":hidden:", f":caption: {caption}", "", *pages, "```\n"])


def glossary(table: str) -> str:
    """As Sphinx's own kind of glossary, whose terms the search finds first."""
    rows = re.findall(r"^\| (.*) \| (.*) \|$", table, re.MULTILINE)[1:]
    entries = "\n".join(f"{term}\n  {meaning}\n" for term, meaning in rows)
    return f"# Glossary\n\n```{{glossary}}\n:sorted:\n\n{entries}```\n"


def lesson_pages() -> Pages:
    """Each worked notebook, with a download of its workbook edition under the title."""
    pages = {}
    for lesson, source in SOURCES.items():
        name = f"{source.stem}.ipynb"
        notebook = json.loads(read(f"lessons/{name}"))
        offer = (
            "\nThis page shows every answer. To write the parts yourself, "
            f"{{download}}`download the workbook notebook <../workbook/{name}>`, and see "
            "[how to use it](README.md#using-the-workbook).\n"
        )
        notebook["cells"][0]["source"].insert(1, offer)
        pages[f"lessons/{name}"] = json.dumps(notebook)
        pages[f"workbook/{name}"] = as_notebook(workbook_cells(lesson))
    return pages


def link_to_code(page: str, text: str) -> tuple[str, set[Path]]:
    """The text with each link to code led to its folder's page, and those folders."""
    folders = set()
    for link in set(LINK.findall(text)):
        target = (ROOT / page).parent.joinpath(link).resolve()
        if target.is_dir() or (target.is_file() and target.suffix == ".py"):
            folder, heading = (
                (target, "") if target.is_dir() else (target.parent, f"#{target.stem}py")
            )
            text = text.replace(f"]({link})", f"](/{code_page(folder)}{heading})")
            folders.add(folder)
    return text, folders


def code_page(folder: Path) -> str:
    return f"code/{folder.relative_to(ROOT).as_posix()}.md"


def listing(folder: Path) -> str:
    # Left out of the search, where code would crowd out the pages that explain it.
    lines = ["---", "orphan: true", "no-search: true", "---"]
    lines += [f"# `{folder.relative_to(ROOT).as_posix()}/`"]
    for path in sorted(folder.glob("*.py")):
        if source := read(path):
            lines += [f"## `{path.name}`", "``````python", source, "``````"]
    return "\n".join(lines)


def build(pages: Pages, site: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        source, built = Path(scratch, "source"), Path(scratch, "built")
        for name, text in pages.items():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            (source / name).write_text(text, encoding="utf-8")
        for picture in (ROOT / "docs").glob("*.png"):
            shutil.copy(picture, source / "docs")
        options = ["--fail-on-warning", "--quiet", "--conf-dir", ROOT / "book"]
        options += ["--doctree-dir", Path(scratch, "doctrees"), source, built]
        if build_main([*map(str, options)]):
            sys.exit("The book was not built: see the warnings above.")
        shutil.copytree(built, site, dirs_exist_ok=True)


if __name__ == "__main__":
    site = Path(sys.argv[1]).resolve()
    build(gather_pages(), site)
    print(f"Open {site / 'index.html'}")
