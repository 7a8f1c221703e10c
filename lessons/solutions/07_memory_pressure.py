"""Solutions to lesson 7."""


def learned_guess(past: list[int], percent: int) -> int:
    covered = (len(past) * percent + 99) // 100
    return sorted(past)[covered - 1]
