"""Solutions to lesson 7."""


def learned_guess(past: list[int], percent: int) -> int:
    covered = (len(past) * percent + 99) // 100
    return sorted(past)[covered - 1]


def buddy_waste(prompt: int, answer: int, guess: int, context: int) -> tuple[int, int]:
    reserved = min(prompt + guess, context)
    piece = 1 << (reserved - 1).bit_length()
    return reserved - prompt - answer, piece - reserved
