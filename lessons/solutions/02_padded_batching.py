"""Solutions to lesson 2."""


def pad_cells(prompt_lengths: list[int], answer_lengths: list[int]) -> int:
    width = max(prompt_lengths) + max(answer_lengths)
    return len(prompt_lengths) * width - sum(prompt_lengths) - sum(answer_lengths)
