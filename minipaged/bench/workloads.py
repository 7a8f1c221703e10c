"""The workloads: seeded random token ids, all sent at once, with the end token ignored."""

import math
import random
from collections.abc import Callable
from typing import NamedTuple

SIGMA = 0.8
SHORTEST = 4


class Job(NamedTuple):
    prompt: list[int]
    output_length: int


Length = Callable[[random.Random], int]


def fixed(length: int) -> Length:
    return lambda rng: length


def uniform(low: int, high: int) -> Length:
    return lambda rng: rng.randint(low, high)


def log_normal(mean: float, cap: int) -> Length:
    mu = math.log(mean) - SIGMA**2 / 2
    return lambda rng: max(SHORTEST, min(cap, round(rng.lognormvariate(mu, SIGMA))))


class Workload(NamedTuple):
    requests: int
    prompt_length: Length
    output_length: Length
    shared_prefix: int = 0

    def jobs(self, vocab_size: int, seed: int, variant: int = 0) -> list[Job]:
        # Two generators, so that the lengths are the same for every vocabulary and variant.
        lengths, ids = random.Random(seed), random.Random(seed + 1 + variant)
        vocabulary = range(vocab_size)
        prefix = ids.choices(vocabulary, k=self.shared_prefix)
        return [
            Job(
                prefix + ids.choices(vocabulary, k=self.prompt_length(lengths)),
                self.output_length(lengths),
            )
            for _ in range(self.requests)
        ]


WORKLOADS = {
    "mixed": Workload(64, log_normal(64, cap=256), log_normal(96, cap=256)),
    "single": Workload(1, fixed(32), fixed(256)),
    "shared-prefix": Workload(32, log_normal(24, cap=64), log_normal(32, cap=96), 512),
    "long": Workload(4, fixed(1536), fixed(128)),
    # Short enough for a large model.
    "eight": Workload(8, fixed(32), fixed(32)),
    "prompt": Workload(1, fixed(512), fixed(1)),
}
DEFAULT_WORKLOADS = ["mixed", "single", "shared-prefix", "long"]
