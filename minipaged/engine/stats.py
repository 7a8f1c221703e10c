"""The engine's counters, as `stats()` reports them."""

from minipaged.engine.scheduler import Scheduler
from minipaged.outputs import EngineStats
from minipaged.runner import Runner


def collect_stats(scheduler: Scheduler, runner: Runner) -> EngineStats:
    blocks = scheduler.blocks
    seated = min(len(scheduler.running), scheduler.max_num_seqs)
    return EngineStats(
        num_blocks=blocks.pool.num_blocks,
        block_size=blocks.block_size,
        bytes_per_block=runner.bytes_per_block,
        used_blocks=blocks.pool.num_used,
        peak_used_blocks=blocks.pool.peak_used,
        running=seated,
        waiting=scheduler.seats_wanted - seated,
        preemptions=scheduler.preemptions,
        prefix_hit_tokens=scheduler.prefix_hit_tokens,
        swaps=blocks.swaps,
        copies=blocks.copies,
    )
