"""What a draft token costs, and whether it is worth that."""

import math
import time
from dataclasses import dataclass
from typing import NamedTuple

from minipaged.runner import Runner
from minipaged.speculation.experts import ExpertShare
from minipaged_kernels import Draw

MEASURED_ROWS = {"cpu": 16, "cuda": 512}  # enough for a pass to be compute-bound
FEWEST_TRIES, MOST_TRIES, SECONDS_FOR_TRIES = 3, 12, 1.0  # the fastest try counts
AGREEMENT = 1.05  # a try this near the fastest shows that neither was disturbed
LEAST_CHANCE = 0.12  # even a memory-bound pass spends something on a row's attention and sampling


class PassTime(NamedTuple):
    """A roofline with a rounded corner: memory-bound for few rows, and compute-bound for many."""

    memory_seconds: float  # to read the weights
    row_seconds: float  # for one row's arithmetic
    lone_row_seconds: float | None = None  # a pass of one row has kernels of its own
    experts: ExpertShare | None = None  # with them, more rows read more weights

    def __call__(self, rows: int) -> float:
        if rows == 1 and self.lone_row_seconds:
            return self.lone_row_seconds
        reading = self.memory_seconds * (self.experts.weights_read(rows) if self.experts else 1)
        return math.cbrt(reading**3 + (self.row_seconds * rows) ** 3)


def measure_pass_time(
    runner: Runner, most_rows: int, experts: ExpertShare | None = None
) -> PassTime:
    """It writes into block 0, so call it before the first request.

    Its rows are all alike, so they choose the same experts, and read what one row reads.
    """

    def seconds(rows: int) -> float:
        chunks = [runner.layout.placeholder(0, 1)] * rows
        start = time.perf_counter()
        logits = runner.logits(runner.run(chunks), list(range(rows)))
        runner.backend.sample(logits, [Draw(0, logits.shape[1], 1, 0, 0)] * rows)  # waits for a GPU
        return time.perf_counter() - start

    rows = max(3, min(MEASURED_ROWS[runner.backend.device.type], most_rows))
    tries: list[tuple[float, float, float]] = []
    while len(tries) < (MOST_TRIES if sum(map(sum, tries)) < SECONDS_FOR_TRIES else FEWEST_TRIES):
        tries.append((seconds(1), seconds(2), seconds(rows)))
        if len(tries) >= FEWEST_TRIES and all(map(_is_settled, zip(*tries, strict=True))):
            break
    one, two, many = map(min, zip(*tries, strict=True))
    # Solve `PassTime`'s formula for its two unknowns, from the times of 2 rows and of many.
    # The clamps only guard against a disturbed clock: a row costs something, and less than a pass.
    two = min(max(two, one), 1.4 * one)
    row_seconds = math.cbrt((many**3 - two**3) / (rows**3 - 2**3))
    row_seconds = min(max(row_seconds, two / rows / 4), two / 2.5)
    memory_seconds = math.cbrt(two**3 - (2 * row_seconds) ** 3)
    return PassTime(memory_seconds, row_seconds, one, experts)


def _is_settled(seconds: tuple[float, ...]) -> bool:
    fastest, second = sorted(seconds)[:2]
    return second <= AGREEMENT * fastest


@dataclass
class StepEstimate:
    """The step that is being planned. Drafts may only raise its expected tokens per second."""

    pass_time: PassTime
    rows: int
    tokens: float  # a known token counts 1, and a draft token its chance of being accepted
    drafting_seconds: float = 0.0

    def gains_from_a_row(self, chance: float, seconds_to_guess: float = 0.0) -> bool:
        now = self.pass_time(self.rows) + self.drafting_seconds
        then = self.pass_time(self.rows + 1) + self.drafting_seconds + seconds_to_guess
        return chance >= LEAST_CHANCE and (self.tokens + chance) * now > self.tokens * then

    def add_row(self, chance: float) -> None:
        self.rows += 1
        self.tokens += chance
