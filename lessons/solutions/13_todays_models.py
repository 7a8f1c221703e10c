"""Solutions to lesson 13."""


def plan_in_place(
    request: Request, count: int, landmarks: set[int], states: dict[int, int], pool: CountingPool
) -> StatePlan:
    start = request.num_computed
    slot = states.pop(start) if states else pool.allocate()
    states[start + count] = slot
    return StatePlan(slot if start else None, {count: slot})


def most_window_blocks(window: int, chunk: int, block_size: int) -> int:
    seen = window - 1 + chunk
    before = block_size - 1  # at worst, the oldest is the last token of its block
    return (before + seen + block_size - 1) // block_size
