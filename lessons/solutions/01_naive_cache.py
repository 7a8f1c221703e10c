"""Solutions to lesson 1."""


def tokens_fed(prompt_length: int, new_tokens: int, cached: bool) -> int:
    if cached:  # each token once, except the last, which nothing follows
        return prompt_length + new_tokens - 1
    return new_tokens * prompt_length + new_tokens * (new_tokens - 1) // 2


def worst_case_users(
    memory: int,
    weights: int,
    context: int,
    layers: int,
    kv_heads: int,
    head_size: int,
    bytes_per_number: int,
) -> int:
    slot_bytes = 2 * layers * kv_heads * head_size * bytes_per_number
    return (memory - weights) // (context * slot_bytes)
