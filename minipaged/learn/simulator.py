"""The real scheduler and block manager with no model behind them, at the scale of the paper.

Who is admitted, who is preempted and which slots are held are the engine's own decisions. Only
the clock is invented: see `CostModel`.
"""

import math
import random
import statistics
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from minipaged import checks
from minipaged.engine.scheduler import Scheduler
from minipaged.learn.reserving import ReservingManager, power_of_two
from minipaged.memory.manager import BlockManager, Move
from minipaged.memory.swap import with_swap
from minipaged.sequence import Chunk, Sequence

# OPT-13B on one 40 GB A100, and mean prompt and answer lengths (Kwon et al., arXiv 2309.06180).
SLOTS, CONTEXT = 15_700, 2048
MEAN_LENGTHS = {"ShareGPT": (161, 338), "Alpaca": (19, 58)}
SIGMA = 1.1  # of the log-normal lengths; the paper gives no spread

# How long each baseline expects an answer to be, given its true length.
ESTIMATES: dict[str, Callable[[int], int]] = {
    "reserve max": lambda answer: CONTEXT,
    "reserve power of two": power_of_two,
    "reserve exact": lambda answer: answer,
}
SYSTEMS = [*ESTIMATES, "paged"]


class Arrival(NamedTuple):
    time: float
    prompt: int
    answer: int


def draw_arrivals(data_set: str, count: int, rate: float, seed: int = 0) -> list[Arrival]:
    """Poisson arrivals at `rate` a second, whose lengths have that data set's means."""
    checks.one_of("data_set", data_set, MEAN_LENGTHS)
    checks.integer("count", count, 1)
    checks.number("rate", rate, 1e-9)
    rng = random.Random(seed)
    mean_prompt, mean_answer = MEAN_LENGTHS[data_set]
    prompts = _lengths(rng, mean_prompt, [CONTEXT // 2] * count)
    answers = _lengths(rng, mean_answer, [CONTEXT - prompt for prompt in prompts])
    arrivals, now = [], 0.0
    for prompt, answer in zip(prompts, answers, strict=True):
        now += rng.expovariate(rate)
        arrivals.append(Arrival(now, prompt, answer))
    return arrivals


def _lengths(rng: random.Random, mean: int, caps: list[int]) -> list[int]:
    """Log-normal, and scaled until the mean is right after capping."""
    draws, scale = [rng.lognormvariate(0, SIGMA) for _ in caps], 1.0
    for _ in range(20):
        lengths = [min(cap, max(1, round(scale * x))) for x, cap in zip(draws, caps, strict=True)]
        scale *= mean / statistics.fmean(lengths)
    return lengths


@dataclass(frozen=True)
class CostModel:
    """A step reads the weights and its sequences' K/V, does its arithmetic, and makes its swaps.

    The times add up. The defaults are OPT-13B in 16 bits, and an A100's data sheet.
    """

    parameters: float = 13e9
    kv_bytes_per_token: float = 800 * 1024
    memory_bytes_per_second: float = 1.555e12
    operations_per_second: float = 312e12
    host_bytes_per_second: float = 32e9
    share_of_peak: float = 0.7
    seconds_per_swapped_block: float = 80 * 5e-6  # a transfer for K and for V in each of 40 layers

    def seconds(self, chunks: list[Chunk], moves: list[Move], block_size: int) -> float:
        read = 2 * self.parameters + self.kv_bytes_per_token * sum(chunk.end for chunk in chunks)
        operations = 2 * self.parameters * sum(map(len, chunks))
        swapped = len(moves) * block_size * self.kv_bytes_per_token
        at_peak = (
            read / self.memory_bytes_per_second
            + operations / self.operations_per_second
            + swapped / self.host_bytes_per_second
        )
        return at_peak / self.share_of_peak + len(moves) * self.seconds_per_swapped_block


class Simulated(NamedTuple):
    system: str
    # These two are averages over the time in which requests were waiting; NaN if none ever was.
    memory: dict[str, float]  # % of all slots: "tokens", "reserved", "internal", "external"
    batch: float
    seconds_per_token: float  # a request's time in the system over its answer's length; the mean
    requests_per_second: float
    preemptions: int

    def __str__(self) -> str:
        waiting = f"{self.batch:.1f} requests a step, {self.memory['tokens']:.1f}% of memory used"
        return (
            f"Simulated {self.system}: {self.requests_per_second:.2f} requests/s, "
            f"{1000 * self.seconds_per_token:.0f} ms a token, "
            + ("nobody waited" if math.isnan(self.batch) else waiting)
        )


def simulate(
    arrivals: list[Arrival],
    system: str = "paged",
    *,
    block_size: int = 16,
    swap: bool = False,
    cost: CostModel | None = None,
) -> Simulated:
    checks.one_of("system", system, SYSTEMS)
    checks.integer("block_size", block_size, 1, 256)
    if not arrivals or not all(0 < a.prompt < a.prompt + a.answer <= CONTEXT for a in arrivals):
        raise ValueError(f"Give arrivals with a prompt and an answer, of at most {CONTEXT} tokens.")
    cost = cost or CostModel()
    requests = {Sequence([0] * arrival.prompt): arrival for arrival in sorted(arrivals)}

    def set_aside(sequence: Sequence) -> int:
        if system == "paged":
            return len(sequence.block_table) * block_size
        _, prompt, answer = requests[sequence]
        return min(prompt + ESTIMATES[system](answer), CONTEXT)

    blocks = BlockManager(SLOTS // block_size, block_size, enable_prefix_caching=False)
    if swap:
        blocks = with_swap(blocks, SLOTS // block_size)
    if system != "paged":
        blocks = ReservingManager(SLOTS, set_aside)
    scheduler = Scheduler(blocks, max_num_seqs=SLOTS, token_budget=SLOTS)

    def enough_seats() -> int:
        """So that only memory limits a batch. No more, as each seat costs scheduling time."""
        seats = len(scheduler.running) + 1
        free = SLOTS - sum(map(set_aside, scheduler.running)) if scheduler.waiting else 0
        for sequence in scheduler.waiting:
            if (free := free - max(len(sequence), set_aside(sequence))) < 0:
                break
            seats += 1
        return seats

    to_come, now = deque(requests), 0.0
    latencies: list[float] = []
    totals: dict[str, float] = dict.fromkeys(("seconds", "batch", "tokens", "needed", "held"), 0)
    while len(latencies) < len(requests):
        if not scheduler.running and not scheduler.waiting:
            now = max(now, requests[to_come[0]].time)
        while to_come and requests[to_come[0]].time <= now:
            scheduler.add(to_come.popleft())
        scheduler.max_num_seqs = enough_seats()
        chunks = scheduler.schedule()
        seconds = cost.seconds(chunks, blocks.take_moves(), block_size)
        now += seconds
        for chunk in chunks:
            sequence, (arrived, prompt, answer) = chunk.sequence, requests[chunk.sequence]
            scheduler.mark_computed(sequence, chunk.end)
            sequence.token_ids.append(0)
            if scheduler.waiting:
                held = set_aside(sequence)
                totals["tokens"] += seconds * chunk.end
                totals["needed"] += seconds * min(held, prompt + answer)
                totals["held"] += seconds * held
                totals["batch"] += seconds
            if len(sequence) == prompt + answer:
                scheduler.remove(sequence)
                latencies.append((now - arrived) / answer)
        totals["seconds"] += seconds * bool(scheduler.waiting)

    mean = {name: total / (totals["seconds"] or math.nan) for name, total in totals.items()}
    slots = {
        "tokens": mean["tokens"],
        "reserved": mean["needed"] - mean["tokens"],  # for tokens that will come
        "internal": mean["held"] - mean["needed"],  # for tokens that never will
        "external": SLOTS - mean["held"],  # rounding up to a buddy, and holes too small to use
    }
    memory = {kind: 100 * count / SLOTS for kind, count in slots.items()}
    latency, rate = statistics.fmean(latencies), len(requests) / now
    return Simulated(system, memory, mean["batch"], latency, rate, scheduler.preemptions)
