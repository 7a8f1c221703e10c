"""How often one sequence's guesses have been right lately."""

from collections.abc import Hashable

PRIOR_WEIGHT = 2  # a prior counts for as much as this many guesses
KEPT_PER_GUESS = 0.97  # so a record covers about the last 30 guesses of its kind
KEPT_PER_STEP = 0.995  # and returns to its prior, so that a proposer which failed is tried again


class Acceptance:
    def __init__(self) -> None:
        self.records: dict[Hashable, tuple[float, float]] = {}  # kind -> (right, tried)

    def chance(self, kind: Hashable, prior: float) -> float:
        right, tried = self.records.get(kind, (0.0, 0.0))
        return (right + PRIOR_WEIGHT * prior) / (tried + PRIOR_WEIGHT)

    def record(self, kind: Hashable, was_right: bool) -> None:
        right, tried = self.records.get(kind, (0.0, 0.0))
        self.records[kind] = KEPT_PER_GUESS * right + was_right, KEPT_PER_GUESS * tried + 1

    def fade(self) -> None:
        for kind, (right, tried) in self.records.items():
            self.records[kind] = KEPT_PER_STEP * right, KEPT_PER_STEP * tried
