"""The book, as `make book` builds it."""

import json
import runpy
from urllib.parse import unquote, urlsplit

import pytest
from bs4 import BeautifulSoup

from minipaged.learn.course.lesson_files import SOURCES
from minipaged.learn.workbook.edition import workbook_files
from support.harness import ROOT, run_python
from support.servers import wait_until

pytestmark = pytest.mark.slow

MAKE_BOOK = ROOT / "book" / "make_book.py"


@pytest.fixture(scope="module")
def book(tmp_path_factory):
    site = tmp_path_factory.mktemp("book")
    script = "import runpy, sys; sys.modules['torch'] = None; del sys.argv[0]\n"  # so no model runs
    script += "runpy.run_path(sys.argv[0], run_name='__main__')"
    run = run_python("-c", script, MAKE_BOOK, site)
    assert (run.returncode, run.stderr) == (0, "")
    return site.resolve()


@pytest.fixture(scope="module")
def pages(book):
    return {path: BeautifulSoup(path.read_bytes(), "html.parser") for path in book.rglob("*.html")}


def page_of(lesson):
    return f"lessons/{SOURCES[lesson].stem}.html"


def test_every_link_leads_somewhere_and_nothing_is_loaded_from_outside(book, pages):
    ids = {path: {tag["id"] for tag in page.select("[id]")} for path, page in pages.items()}
    targets = set()
    for path, page in pages.items():
        for tag in page.select("[href], [src]"):
            url = urlsplit(tag.get("href", tag.get("src")))
            if url.scheme or url.netloc:
                assert tag.name == "a", (path, tag)
                continue
            target = (path.parent / unquote(url.path)).resolve() if url.path else path
            assert target.is_file() and target.is_relative_to(book), (path, tag)
            assert not url.fragment or unquote(url.fragment) in ids[target], (path, tag)
            targets.add(target.relative_to(book).as_posix())
    docs = {f"docs/{path.stem}.html" for path in (ROOT / "docs").glob("*.md")}
    assert docs | {"kernels/README.html", "glossary.html", "code/minipaged/engine.html"} <= targets


def test_the_lessons_are_in_order_with_their_pictures_and_workbooks(book, pages, tmp_path):
    menu = [link["href"] for link in pages[book / "index.html"].select(".sidebar-tree a")]
    assert menu[1:15] == [page_of(lesson) for lesson in range(14)]
    workbook = workbook_files(tmp_path)
    for lesson, source in SOURCES.items():
        page, notebook = pages[book / page_of(lesson)], source.with_suffix(".ipynb")
        cells = json.loads(notebook.read_bytes())["cells"]
        shown = [
            kind for c in cells for out in c.get("outputs", []) for kind in out.get("data", [])
        ]
        assert len(page.select("article img")) == shown.count("image/png") > 0
        assert len(page.select("article iframe")) == shown.count("text/html")
        (download,) = page.select("a.download")
        assert download["href"].endswith(notebook.name)
        assert (book / "lessons" / download["href"]).read_bytes() == workbook[notebook.name]


@pytest.mark.parametrize("link", ["nowhere.md", "other.md#no-such-heading", "minipaged/gone.py"])
def test_a_broken_link_fails_the_build(link, tmp_path):
    build = runpy.run_path(str(MAKE_BOOK))["build"]
    other = {"other.md": "---\norphan: true\n---\n# Other", "docs/note.txt": ""}
    build(other | {"index.md": "# Home\n\n[A link](other.md#other)"}, tmp_path / "good")
    with pytest.raises(SystemExit, match="not built"):
        build(other | {"index.md": f"# Home\n\n[A link]({link})"}, tmp_path / "bad")
    assert not (tmp_path / "bad").exists()


@pytest.mark.browser
@pytest.mark.parametrize("width", [1366, 375])
def test_a_player_steps_and_fits_its_frame(book, page, width):
    def wait_until_it_fits():
        html = player.locator("html")
        wait_until(
            lambda: int(frame.get_attribute("height")) == html.evaluate("e => e.offsetHeight")
        )

    page.set_viewport_size({"width": width, "height": 800})
    page.goto((book / page_of(5)).as_uri())
    frame, player = page.locator("iframe"), page.frame_locator("iframe")
    frame.scroll_into_view_if_needed()
    first = player.locator("#sentence").inner_text()
    wait_until_it_fits()
    player.get_by_label("Next step").click()
    assert player.locator("#position").inner_text().startswith("Step 2 of")
    assert player.locator("#sentence").inner_text() != first
    wait_until_it_fits()


@pytest.mark.browser
def test_the_search_finds_a_term_and_its_lesson(book, page):
    page.goto((book / "index.html").as_uri())
    page.get_by_placeholder("Search").fill("online softmax")
    page.keyboard.press("Enter")
    page.get_by_text("Search finished").wait_for()
    results = page.locator("ul.search a")
    found = [link.get_attribute("href") for link in results.all()]
    assert "glossary.html#term-online-softmax" in found
    assert not any(href.startswith("code/") for href in found)
    results.filter(has_text="Lesson 4").first.click()
    assert page.locator("h1").inner_text().startswith("Lesson 4")


@pytest.mark.browser
@pytest.mark.parametrize("width", [pytest.param(1366, marks=pytest.mark.exhaustive), 375])
def test_no_page_is_wider_than_the_screen(book, pages, page, width):
    page.set_viewport_size({"width": width, "height": 800})
    page.emulate_media(color_scheme="dark")
    for path in (path for path in pages if "code" not in path.relative_to(book).parts):
        page.goto(path.as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= width, path
    background = page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert max(map(int, background.strip("rgb()").split(","))) < 50
