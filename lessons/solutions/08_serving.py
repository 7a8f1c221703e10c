"""Solutions to lesson 8."""


def replicas_needed(users: int, speed: int, replica_speed: int, replica_users: int) -> int:
    each = min(replica_speed // speed, replica_users)
    return (users + each - 1) // each
