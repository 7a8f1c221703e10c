"""Solutions to lesson 5."""


def split_budget(pending_tokens: list[int], budget: int) -> list[int]:
    counts = []
    for pending in pending_tokens:
        counts.append(min(pending, budget))
        budget -= counts[-1]
    return counts


def count_victims(blocks_held: list[int], num_free: int, needed: int) -> int:
    victims = 0
    while num_free < needed:
        victims += 1
        num_free += blocks_held[-victims]
    return victims
