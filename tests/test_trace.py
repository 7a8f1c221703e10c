"""Recording a run, and playing it in Chromium."""

from collections import Counter

import pytest
from typer.testing import CliRunner

from harness import drain, greedy, harsh_llm
from minipaged import BeamSearchParams, SamplingParams
from minipaged.cli import app
from minipaged.trace import record
from minipaged.trace.trace import letter

MARKUP = "</script><img src=x onerror=alert(1)>/*draw.js*/"


@pytest.fixture(scope="module")
def recording(tiny_folder):
    llm = harsh_llm(tiny_folder, block_size=4, num_blocks=7, max_num_batched_tokens=8)
    with record(llm) as trace:
        llm.generate(["shared start, a", "shared start, b", "君"], greedy(9))
    assert llm.engine.listeners == []
    return trace, llm


@pytest.fixture(scope="module")
def sharing(tiny_folder):
    llm = harsh_llm(tiny_folder, block_size=4, num_blocks=6, preemption_mode="swap")
    with record(llm) as trace:
        llm.generate("hello", SamplingParams(n=3, seed=0, max_tokens=8))
        llm.beam_search("hi", BeamSearchParams(beam_width=3, max_tokens=6))
    return trace, llm


def test_frames_are_the_engines_own_steps(recording):
    trace, llm = recording
    computed = [
        [(r.stored - r.computed, r.stored) for r in f.rows if r.computed] for f in trace.frames
    ]
    assert computed == [*llm.steps, []]
    rows = [row for frame in trace.frames for row in frame.rows]
    assert sum(row.state == "preempted" for row in rows) == llm.engine.stats().preemptions > 0
    assert sum(row.state == "finished" for row in rows) == 3
    assert max(max(frame.references.values(), default=0) for frame in trace.frames) == 2
    assert trace.requests[2].tokens[:4] == ["<s>", "…", "…", "君"]


def test_sentences_say_what_happened_and_why(recording):
    sentences = [frame.sentence for frame in recording[0].frames]
    assert sentences[0] == (
        "A is admitted and computes 8 tokens, all that the budget allows; "
        "B waits because the token budget is spent."
    )
    for phrase in (
        "finds 12 tokens in the prefix cache",
        "pool is full, so",
        "returns",
        "finishes",
    ):
        assert any(phrase in sentence for sentence in sentences), phrase


def test_an_abort_is_told(tiny_folder):
    llm = harsh_llm(tiny_folder)
    with record(llm) as trace:
        for name in "ab":
            llm.engine.add_request(name, name, greedy(3))
        llm.engine.step()
        llm.engine.abort_request("b")
        drain(llm.engine)
    assert trace.frames[1].sentence == "A computes one token; B was aborted."


def test_forks_copies_and_swaps_are_told(sharing):
    trace, llm = sharing
    moves = Counter(kind for frame in trace.frames for kind, _, _ in frame.moves)
    assert moves["copy"] == llm.engine.stats().copies > 0 < moves["swap in"] <= moves["swap out"]
    sentences = " ".join(frame.sentence for frame in trace.frames)
    for phrase in (
        "A forks, and shares its blocks with B, C",
        "A must write to shared block 1, so it gets a copy, 2",
        "C is swapped out to host memory",
        "C is swapped back in",
        "finishes (dropped)",
    ):
        assert phrase in sentences


def test_letters_go_on_after_z():
    assert [letter(n) for n in (0, 25, 26, 27, 702)] == ["A", "Z", "AA", "AB", "AAA"]


def test_the_command_writes_a_page(tiny_folder, tmp_path):
    path = tmp_path / "run.html"
    arguments = ["trace", "one", "two", "-m", str(tiny_folder), "--output", str(path)]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert "Wrote 13 steps" in result.stdout
    assert '"format":1' in path.read_text("utf-8")


@pytest.mark.browser
def test_the_controls(recording, page, tmp_path):
    trace, _ = recording
    trace.save(tmp_path / "run.html")
    page.clock.install()
    page.goto((tmp_path / "run.html").as_uri())
    page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 60)

    def assert_shows(index):
        frame = trace.frames[index]
        assert page.inner_text("#sentence") == frame.sentence
        assert page.locator(".arrow").count() == sum(len(row.table) for row in frame.rows)
        assert page.locator("#stage .token.stored").count() == sum(r.stored for r in frame.rows)
        assert page.locator("#stage .known").count() == sum(r.known - r.stored for r in frame.rows)
        shared = sum(count > 1 for count in frame.references.values())
        assert page.locator(".count", has_text="2 refs").count() == shared

    for index in range(len(trace.frames)):
        assert_shows(index)
        page.keyboard.press("ArrowRight")
    page.fill("#slider", "3")
    page.keyboard.press("ArrowLeft")
    assert_shows(2)
    page.click("#play")
    page.clock.run_for(2500)
    assert_shows(4)
    page.click("#play")
    page.clock.run_for(5000)
    assert_shows(4)


@pytest.mark.browser
def test_copies_and_swaps_are_drawn(sharing, page):
    trace, _ = sharing
    page.set_content(trace.to_html())
    for frame in trace.frames:
        assert page.locator(".move").count() == len(frame.moves)
        assert page.locator(".saved").count() == sum(len(row.host_table) for row in frame.rows)
        page.keyboard.press("ArrowRight")


@pytest.mark.browser
def test_markup_in_a_token_stays_text_also_inline(tiny_folder, page):
    llm = harsh_llm(tiny_folder)
    with record(llm) as trace:
        llm.generate("hi", greedy(1))
    trace.requests[0].tokens[0] = MARKUP + '"></iframe>'
    page.set_content(trace._repr_html_())
    player = page.frame_locator("iframe")
    assert player.locator("#stage .token").first.text_content() == trace.requests[0].tokens[0]
    assert player.locator("img").count() == page.locator("img").count() == 0
