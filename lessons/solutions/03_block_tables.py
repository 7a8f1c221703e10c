"""Solutions to lesson 3."""


def slot_mapping(block_table: list[int], start: int, end: int, block_size: int) -> list[int]:
    return [block_table[p // block_size] * block_size + p % block_size for p in range(start, end)]


def blocks_to_add(blocks_held: int, known_tokens: int, block_size: int) -> int:
    needed = (known_tokens + block_size - 1) // block_size
    return max(0, needed - blocks_held)
