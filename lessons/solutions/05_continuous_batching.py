"""Solutions to lesson 5."""


def count_victims(blocks_held: list[int], num_free: int, needed: int) -> int:
    victims = 0
    while num_free < needed:
        victims += 1
        num_free += blocks_held[-victims]
    return victims
