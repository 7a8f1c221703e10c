"""The picture of the pool that the live page asks for."""

from minipaged.serve.live import MOST_VIEWERS, PoolView
from support.harness import drain, greedy, harsh_llm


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
