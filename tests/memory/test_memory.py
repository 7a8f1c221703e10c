"""The pool, the prefix cache and the cost of bookkeeping. No model is involved."""

import sys

import pytest

from minipaged.engine.fair_scheduler import FairScheduler
from minipaged.engine.scheduler import Scheduler
from minipaged.memory.manager import BlockManager
from minipaged.memory.pool import BlockPool
from minipaged.sequence import Sequence


def step(scheduler):
    for chunk in scheduler.schedule():
        scheduler.mark_computed(chunk.sequence, chunk.end)
        if chunk.end == len(chunk.sequence):
            chunk.sequence.token_ids.append(0)


def compute_and_free(scheduler, token_ids):
    """Returns how many tokens were found in the cache."""
    sequence = Sequence(list(token_ids))
    scheduler.add(sequence)
    step(scheduler)
    scheduler.remove(sequence)
    return sequence.num_cached_tokens


def make_scheduler(num_blocks, max_num_seqs=4):
    return Scheduler(BlockManager(num_blocks, 2, True), max_num_seqs, token_budget=100)


def test_a_shared_block_is_free_after_its_last_release():
    pool = BlockPool(2)
    block = pool.allocate()
    pool.share(block)
    pool.release(block, keep_contents=False)
    assert pool.num_free == 1
    pool.release(block, keep_contents=False)
    assert pool.num_free == 2
    with pytest.raises(KeyError):
        pool.release(block, keep_contents=False)


def test_allocation_prefers_empty_then_untouched_then_the_oldest_idle():
    pool = BlockPool(4)
    a, b, c = (pool.allocate() for _ in range(3))
    pool.release(b, keep_contents=True)
    pool.release(a, keep_contents=True)
    pool.release(c, keep_contents=False)
    assert [pool.allocate() for _ in range(4)] == [c, 3, b, a]


def test_the_same_block_after_another_prefix_is_no_hit():
    scheduler = make_scheduler(16)
    compute_and_free(scheduler, [1, 1, 5, 5, 9])
    compute_and_free(scheduler, [2, 2, 6, 6, 9])
    assert compute_and_free(scheduler, [2, 2, 5, 5, 9]) == 2
    assert compute_and_free(scheduler, [5, 5, 9]) == 0
    assert compute_and_free(scheduler, [1, 1, 5, 5, 9]) == 4


def test_a_hash_collision_is_no_hit():
    twin = 1 + sys.hash_info.modulus
    assert hash((1, 1)) == hash((1, twin))
    scheduler = make_scheduler(16)
    compute_and_free(scheduler, [1, 1, 9])
    assert compute_and_free(scheduler, [1, twin, 9]) == 0


def test_eviction_takes_the_end_of_the_least_recently_used_prefix():
    scheduler = make_scheduler(5)
    a, b = [1, 1, 2, 2, 9], [3, 3, 4, 4, 9]
    for token_ids in (a, b, a, [5, 5, 9]):
        compute_and_free(scheduler, token_ids)
    assert compute_and_free(scheduler, a) == 4
    assert compute_and_free(scheduler, b) == 2


@pytest.mark.parametrize("num_calls", [1, 2])
@pytest.mark.parametrize("identical", [False, True])
def test_bookkeeping_does_not_grow_with_the_pool_or_the_queue(identical, num_calls):
    def lines_executed(num_blocks, queue_length):
        scheduler = make_scheduler(num_blocks)
        if num_calls > 1:
            scheduler = FairScheduler(scheduler)
        for i in range(queue_length):
            scheduler.add(Sequence([0 if identical else i] * 5, call_id=i % num_calls))
        lines = []

        def trace(frame, event, argument):
            lines.append(event)
            return trace

        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            for _ in range(10):
                step(scheduler)
                scheduler.remove(next(iter(scheduler.running)))
                scheduler.remove(next(reversed(scheduler.waiting)))
        finally:
            sys.settrace(previous)
        return len(lines)

    assert lines_executed(10**9, 20_000) == lines_executed(100, 40) > 1000


def test_with_enough_idle_blocks_no_new_memory_is_touched():
    blocks = BlockManager(100, block_size=2, enable_prefix_caching=True)
    blocks.limit_prefix_cache(6)
    pool, taken = blocks.pool, []
    for _ in range(7):
        taken.append(pool.allocate())
        pool.release(taken[-1], keep_contents=True)
    assert taken == [0, 1, 2, 0, 1, 2, 0]
