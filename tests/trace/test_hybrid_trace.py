"""Traces of models with windows and states. Blocks hold 4 tokens.

mistral       one table, with a window of 8
gemma4_text   a full table, and one with a window of 6
qwen3_5_text  a full table, and a state of 8 blocks
lfm3          a full table, two with a window of 7, and a state of 4 blocks
"""

import re
from collections import Counter

import pytest

from minipaged import BeamSearchParams, SamplingParams
from minipaged.engine.scheduler import Scheduler
from minipaged.memory.layout import NO_BLOCK, held_blocks
from minipaged.memory.prefix_cache import EMPTY_PREFIX, BlockKey
from minipaged.trace import record
from support.harness import as_prompt, drain, generate, greedy, harsh_llm
from support.speculating import scripted_llm
from support.tiny import byte_tokenizer, random_ids, tiny_model

PROMPTS = [as_prompt(random_ids(16) + random_ids(4, seed)) for seed in (1, 2)]
SWAP = {"preemption_mode": "swap"}
# As large as a real model's: 13 tables, and a state of 80 blocks.
LARGE = {
    "num_hidden_layers": 14,
    "layer_types": ["conv", "full_attention", *["sliding_attention"] * 12],
    "conv_L_cache": 283,
}


def small_llm(model, **options):
    model = tiny_model(model) if isinstance(model, str) else model
    return harsh_llm(model, **{"block_size": 4, "max_num_batched_tokens": 8} | options)


def run(llm, prompts=PROMPTS, max_tokens=14):
    with record(llm) as trace:
        llm.generate(prompts, greedy(max_tokens), use_tqdm=False)
    return trace


def sentences(trace):
    return [frame.sentence for frame in trace.frames]


def blocks_of(row):
    every = row.table, *row.other_tables, *row.states.values()
    return [block for blocks in every for block in blocks if block != NO_BLOCK]


@pytest.fixture(scope="module")
def all_three():
    return run(small_llm("lfm3", num_blocks=13, **SWAP))


def test_a_window_gives_back_its_blocks():
    trace = run(small_llm("mistral"), PROMPTS[:1], 6)
    assert (trace.windows, trace.state_blocks) == ([8], 0)
    (first,), (second,) = (frame.rows for frame in trace.frames[:2])
    assert (first.table, first.given_back) == ([0, 1], [])
    assert second.table == [NO_BLOCK, NO_BLOCK, 2, 3]
    assert second.given_back == [(0, 0, 0), (0, 1, 1)]
    assert sentences(trace)[1].endswith("A's window moves on, so it gives back 2 blocks.")
    assert re.fullmatch(r"A computes one token\. A grows into block \d\.", sentences(trace)[3])
    assert [len(frame.references) for frame in trace.frames] == [2, 2, 2, 3, 3, 3, 2, 3, 0]


def test_a_hit_is_at_a_snapshot(all_three):
    told = sentences(all_three)
    assert told[1].endswith(
        "The prefix cache gains the snapshots of A after 12 and A after 16 tokens, "
        "and drops the snapshot of A after 8 tokens."
    )
    assert "B is admitted, finds 16 tokens, up to a snapshot, in the prefix cache and" in told[2]
    assert "A grows into 3 blocks, one for each table." in told[3]
    frame = all_three.frames[1]
    inside, at_the_end = frame.snapshots
    assert (inside.position, at_the_end.position) == (12, 16)
    assert frame.rows[0].states == {16: at_the_end.blocks}
    # No row ever has the one from inside the chunk.
    assert len(inside.blocks) == 4 and set(inside.blocks) <= {*frame.cached} - {*frame.references}


def test_an_older_snapshot_is_shown_but_is_no_news():
    llm = small_llm("qwen3_5_text")
    llm.generate(PROMPTS[0], greedy(1))
    first = run(llm, PROMPTS[1:], 1).frames[0]
    assert [snapshot.position for snapshot in first.snapshots] == [12, 16, 20]
    assert "finds 12 tokens, up to a snapshot" in first.sentence
    assert first.sentence.endswith("gains the snapshots of A after 16 and A after 20 tokens.")


def test_recording_keeps_no_prefix_alive():
    llm = small_llm("lfm3", num_blocks=12)
    with record(llm):
        for seed in (0, 1, 2, 3):
            generate(llm, random_ids(20, seed), greedy(8))
        keys = [BlockKey(EMPTY_PREFIX, tuple(random_ids(4, seed)), None) for seed in (0, 3)]
        first, last = map(llm.engine.scheduler.blocks.cache.find, keys)
        assert first is None and last is not None


def test_waiting_is_told_as_it_was_at_the_schedule():
    """A step holds two states, and has released one by the time that the recorder looks."""
    strangers = [as_prompt(random_ids(4, seed)) for seed in (1, 2)]
    crowded = run(small_llm("qwen3_5_text", num_blocks=30), strangers, 2)
    assert "B waits for free blocks." in sentences(crowded)[0]
    alike = run(small_llm("qwen3_5_text", max_num_batched_tokens=64), max_tokens=1)
    assert "B waits for its prefix to reach the cache." in sentences(alike)[0]


def test_a_swap_counts_every_table_and_the_state():
    trace = run(small_llm("lfm3", num_blocks=14, enable_prefix_caching=False, **SWAP))
    frame = next(frame for frame in trace.frames if frame.moves)
    row = frame.rows[1]
    assert frame.sentence.startswith(
        "B needs more blocks than are free, so B itself is preempted: it is the youngest running "
        "sequence. B gives up 15 blocks and swaps 13 of them out to host memory. A computes"
    )
    # Its full table had 2 more blocks, for the rest of its prompt. The last 4 are its state.
    assert row.host_stored == 11 and row.host_table == list(range(13))
    assert row.host_tables == [[0, 1, 2], [3, 4, 5], [6, 7, 8]]
    assert "B returns, swaps 13 blocks back in and computes 8 tokens" in " ".join(sentences(trace))


def test_a_swapped_window_keeps_its_gaps(all_three):
    row = next(row for frame in all_three.frames for row in frame.rows if row.host_table)
    gaps = [NO_BLOCK] * 5
    assert row.host_stored == 28
    assert row.host_tables == [list(range(7)), [*gaps, 7, 8], [*gaps, 9, 10]]


def test_a_victim_that_is_back_within_the_step():
    class Restless(Scheduler):
        def schedule(self):
            for sequence in list(self.running):
                self.preempt(sequence, None)
            return super().schedule()

    llm = small_llm("lfm3", **SWAP)
    llm.engine.scheduler = Restless(llm.engine.scheduler.blocks, 8, 8)
    assert sentences(run(llm, as_prompt(random_ids(6)), 2))[1].startswith(
        "The scheduling policy preempts A. A gives up 10 blocks and swaps them out to host memory. "
        "A returns, finds 3 of its blocks in the prefix cache, swaps 7 blocks back in and computes"
    )


def test_a_fork_copies_a_block_of_each_table():
    llm = small_llm("gemma4_text")
    with record(llm) as trace:
        llm.generate(as_prompt(random_ids(6)), SamplingParams(n=2, seed=0, max_tokens=3))
    assert len(trace.frames[1].moves) == 2
    assert sentences(trace)[1] == (
        "A, B each compute one token. A must write to 2 shared blocks, so it gets a copy of each."
    )


def test_a_draft_has_a_state_for_each_token():
    model, prompt = tiny_model("lfm3"), random_ids(10)
    answer = generate(small_llm(model), prompt, greedy(12)).token_ids
    guesses = [*answer[:3], answer[3] + 1, *answer[4:]]
    llm = scripted_llm(model, guesses, most=7, block_size=4, tokenizer=byte_tokenizer())
    frame = run(llm, as_prompt(prompt), 12).frames[1]
    assert frame.sentence.startswith(
        "A verifies a draft of 7 tokens, accepts 2 and rejects 5, and gains 3 tokens. "
        "A takes 6 blocks for the draft's K/V, and will give 3 of them back. "
        "A state cannot be rolled back, so A writes 8 of them, one after each token that it "
        "computes, and goes on from the one after 13 tokens. "
        "A's windows move on, so it gives back 2 blocks."
    )
    assert list(frame.rows[0].states) == [13]


@pytest.mark.parametrize(
    ("family", "num_blocks"),
    [("mistral", 7), ("gemma4_text", 8), ("qwen3_5_text", 42), ("lfm3", 16)],
)
def test_under_pressure_every_block_has_its_owners_and_every_count_is_true(family, num_blocks):
    llm = small_llm(family, num_blocks=num_blocks, **SWAP)
    engine, held, losses = llm.engine, [], []
    engine.listeners.append(lambda _: held.append(engine.stats().used_blocks))
    engine.scheduler.preemption_listeners.append(
        lambda victim, _: losses.append(len(held_blocks(victim)))
    )
    with record(llm) as trace:
        engine.add_request("samples", PROMPTS[0], SamplingParams(n=3, seed=0, max_tokens=8))
        search = BeamSearchParams(beam_width=3, max_tokens=6)
        engine.enqueue(engine.validator.make_beam_request("beams", PROMPTS[1], search))
        drain(engine)
    assert [len(frame.references) for frame in trace.frames] == [*held, 0]
    moved = Counter()
    for frame in trace.frames:
        assert Counter(block for row in frame.rows for block in blocks_of(row)) == frame.references
        moved.update(kind for kind, _, _ in frame.moves)
    text = " ".join(sentences(trace))
    told = re.findall(r"gives up (\d+) blocks and swaps (\w+)", text)
    assert [int(count) for count, _ in told] == losses
    assert sum(int(part if part.isdigit() else count) for count, part in told) == moved["swap out"]
    assert sum(map(int, re.findall(r"swaps (\d+) blocks? back in", text))) == moved["swap in"] > 0


def titles(page, selector):
    return page.eval_on_selector_all(selector, "all => all.map(each => each.title)")


def numbers(page, selector):
    return {int(title.removeprefix("host").split()[0]) for title in titles(page, selector)}


@pytest.mark.browser
def test_the_player_draws_every_block_as_what_it_is(all_three, page):
    page.set_content(all_three.to_html())
    assert page.inner_text(".layout") == (
        "Each sequence has 1 block table for all its tokens, 2 block tables for the last 7 tokens "
        "(a window) and a state of 4 blocks."
    )
    for frame in all_three.frames:
        holders = page.locator(".device .physical .count").all_text_contents()
        for block in frame.references:
            assert holders[block] == ", ".join(
                "AB"[row.request] for row in frame.rows if block in blocks_of(row)
            )
        windows = {b for row in frame.rows for table in row.other_tables for b in table}
        states = {b for row in frame.rows for state in row.states.values() for b in state}
        snapshots = {block for snapshot in frame.snapshots for block in snapshot.blocks}
        assert numbers(page, ".device .window") == windows - {NO_BLOCK}
        assert numbers(page, ".device .state") == states | snapshots
        assert numbers(page, ".device .snapshot") == snapshots
        assert numbers(page, ".host .state") == {b for r in frame.rows for b in r.host_table[-4:]}
        assert str(NO_BLOCK) not in page.inner_html("#stage")
        page.keyboard.press("ArrowRight")

    page.evaluate("show(2)")
    first, row = page.locator(".request").first, all_three.frames[2].rows[0]
    labels = [text for text in first.locator("small").all_inner_texts() if "window" in text]
    assert labels[:3] == ["window: none", "window: none", "window: given back"]
    assert first.locator(".slab").inner_text() == "state after 20 tokens"
    assert numbers(page, ".device .physical:has(.move)") == {b for _, _, b in row.given_back}
    assert page.locator(".device .move").all_inner_texts() == ["given back"] * 2
    first.hover()
    assert numbers(page, ".picked") == set(blocks_of(row))
    page.locator(".snapshots .block", has_text="A after 12 tokens").hover()
    assert numbers(page, ".picked") == set(all_three.frames[2].snapshots[0].blocks)
    legend = page.inner_text(".legend")
    assert "snapshot" in legend and "given back" in legend and "rrows" not in legend


@pytest.mark.browser
def test_tokens_that_every_window_has_left_are_faded(page):
    page.set_content(run(small_llm("mistral"), PROMPTS[:1], 1).to_html())
    page.evaluate("show(2)")
    assert page.locator("#stage .outgrown .token").count() == 12
    assert "snapshot" not in page.inner_text("body").lower()


@pytest.mark.browser
def test_a_real_models_size_fits_a_phone(page):
    trace = run(small_llm(tiny_model("lfm3", **LARGE), num_blocks=80), max_tokens=3)
    assert (len(trace.windows), trace.state_blocks) == (13, 80)
    page.set_viewport_size({"width": 390, "height": 800})
    page.set_content(trace.to_html())
    page.evaluate("show(3)")
    # Each has 2 + 12 * 2 blocks of K/V and its state to itself, and they share 4 + 12.
    holders = "all => all.map(each => getComputedStyle(each, '::after').content)"
    drawn = Counter(page.eval_on_selector_all(".device :is(.held, .shared)", holders))
    assert drawn == {'"A"': 106, '"B"': 106, '"2"': 16}
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert page.locator(".request").first.bounding_box()["height"] < 300
    assert page.locator(".device").bounding_box()["height"] < 800


@pytest.mark.browser
def test_a_trace_without_the_new_fields_still_plays(tiny_folder, page):
    trace = run(small_llm(tiny_folder), "hello", 4)
    new = (
        r',"(other_tables|states|host_tables|given_back|snapshots|windows|state_blocks)":(\[]|{}|0)'
    )
    html, count = re.subn(new, "", trace.to_html())
    assert count == 2 + 5 * 4 + 1
    page.set_content(html)
    page.keyboard.press("ArrowRight")
    assert page.locator(".arrow").count() == 2
    assert not re.search("window|state|snapshot", page.inner_text("body"))
