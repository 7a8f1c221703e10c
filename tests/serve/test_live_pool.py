"""The picture of the pool that the live page asks for."""

import pytest

from minipaged.memory.layout import held_blocks
from minipaged.serve.live import MOST_VIEWERS, PoolView
from support.harness import as_prompt, drain, greedy, harsh_llm
from support.tiny import random_ids, tiny_model


def send(view, request_id, prompt, max_tokens=8):
    view.engine.add_request(request_id, prompt, greedy(max_tokens, ignore_eos=True))
    sequence = view.engine.requests[request_id].branches[0].sequence
    view.remember(request_id, sequence)
    return sequence


def test_it_is_the_same_whatever_a_stranger_wrote(tiny_folder):
    def pictures(strangers_text):
        view = PoolView(harsh_llm(tiny_folder).engine)
        send(view, "page-viewer", "My PIN is 4711. " * 3)
        send(view, "page-stranger", {"prompt": strangers_text, "cache_salt": "another"})
        while view.engine.has_unfinished_requests():
            view.engine.step()
            yield [view.snapshot(viewer) for viewer in ("page-viewer", "page-unknown", "")]

    assert list(pictures("My PIN is 4711. " * 3)) == list(pictures("Quite otherwise." * 3))


def test_a_block_is_yours_only_while_you_hold_it(tiny_folder):
    view = PoolView(harsh_llm(tiny_folder).engine)
    first = send(view, "page-first", "x" * 20 + "y" * 20, max_tokens=4)
    view.engine.step()
    common, rest, _ = first.block_table
    drain(view.engine)
    second = send(view, "page-second", "x" * 20)
    view.engine.step()
    assert view.snapshot("page-second")["own"] == second.block_table
    assert second.block_table[0] == common
    idle = view.snapshot("page-first")
    assert idle["own"] == [] and idle["reusable"] == idle["cached"] == [rest]
    assert idle["num_cached"] == 1


def test_viewers_of_a_crowded_pool_see_their_own_blocks_and_move_no_others(tiny_folder):
    view = PoolView(harsh_llm(tiny_folder, num_blocks=300, max_num_batched_tokens=4096).engine)
    for letter in "ab":
        send(view, letter, letter * 1200)
    view.engine.step()
    before = view.snapshot()["blocks"]
    pages = {f"page-{n}": send(view, f"page-{n}", f"{n}") for n in range(MOST_VIEWERS + 1)}
    view.engine.step()
    after = view.snapshot()["blocks"]
    assert sum(old != new for old, new in zip(before, after, strict=True)) == len(pages)
    for viewer, sequence in pages.items():
        picture = view.snapshot(viewer)
        assert picture["own"] == sequence.block_table != [] and picture["blocks"] == after
    drain(view.engine)
    send(view, "page-last", "z")
    assert len(view.viewers) == MOST_VIEWERS


@pytest.mark.parametrize(
    ("family", "num_own", "num_reusable"),
    [("mistral", 3, 2), ("gemma4_text", 6 + 3, 6 + 2), ("qwen3_5_text", 14, 14), ("lfm3", 16, 14)],
)
def test_windows_and_states_are_yours_and_then_reusable(family, num_own, num_reusable):
    view = PoolView(harsh_llm(tiny_model(family), block_size=4).engine)
    sequence = send(view, "page-first", as_prompt(random_ids(22)), max_tokens=4)
    view.engine.step()
    picture = view.snapshot("page-first")
    assert picture["num_held"] == picture["num_own"] == num_own
    held = {block for block, count in picture["references"].items() if count}
    assert set(picture["own"]) == {link["physical"] for link in picture["links"]} == held
    assert [link["physical"] for link in picture["links"] if "table" not in link] == (
        sequence.states[22]
    )
    drain(view.engine)
    picture = view.snapshot("page-first")
    assert picture["own"] == [] and picture["num_cached"] == len(picture["cached"]) > num_reusable
    assert picture["num_reusable"] == len(picture["reusable"]) == num_reusable
    assert len({*picture["reusable"]} & {*picture["snapshots"]}) == picture["state_blocks"]

    following = send(view, "page-next", as_prompt([*sequence.token_ids, 1]))
    view.engine.scheduler.schedule()
    assert following.num_computed == 24 and set(picture["reusable"]) < set(held_blocks(following))


def test_a_snapshot_that_no_picture_saw_held_gets_its_places():
    view = PoolView(harsh_llm(tiny_model("qwen3_5_text"), block_size=4, num_blocks=600).engine)
    send(view, "stranger", as_prompt(random_ids(500)), max_tokens=1)
    send(view, "another", as_prompt(random_ids(630, seed=1)), max_tokens=1)
    drain(view.engine)
    send(view, "page-late", as_prompt(random_ids(80, seed=2)), max_tokens=2)
    drain(view.engine)
    picture = view.snapshot("page-late")
    assert len(picture["reusable"]) == 20 + 8 and max(picture["reusable"]) >= len(view.places)


def test_a_hybrid_picture_is_the_same_whatever_was_written():
    def pictures(seed):
        view = PoolView(harsh_llm(tiny_model("lfm3"), block_size=4).engine)
        send(view, "page-viewer", as_prompt(random_ids(22)))
        send(view, "page-stranger", as_prompt(random_ids(22, seed)) | {"cache_salt": "another"})
        while view.engine.has_unfinished_requests():
            view.engine.step()
            yield [view.snapshot(viewer) for viewer in ("page-viewer", "page-stranger", "")]

    assert list(pictures(0)) == list(pictures(1))
