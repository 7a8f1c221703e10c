"""Solutions to lesson 6."""


def blocks_held(prompt: int, answers: list[int], block_size: int) -> int:
    shared, rest = divmod(prompt, block_size)
    return shared + sum((rest + answer + block_size - 1) // block_size for answer in answers)
