"""Solutions to lesson 8."""


def replicas_needed(users: int, speed: int, replica_speed: int, replica_users: int) -> int:
    each = min(replica_speed // speed, replica_users)
    return (users + each - 1) // each


def heads_per_rank(heads: int, kv_heads: int, ranks: int) -> list[int]:
    each, extra = divmod(kv_heads, ranks)
    return [(each + (rank < extra)) * (heads // kv_heads) for rank in range(ranks)]
