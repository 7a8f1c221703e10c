"""Cutting a step's attention into tasks.

A prompt's task is a few neighbouring tokens and one KV head. A decode has only one token, so its
task takes several KV heads. They lie side by side in each block, and memory delivers one long run
faster than several short ones.
"""

from typing import NamedTuple

import numpy as np

from minipaged_kernels.cpu.jit import helper


class Task(NamedTuple):
    sequence: int
    kv_head: int  # the first of them
    kv_heads: int
    first: int  # token, in the flat batch
    tokens: int
    position: int  # of the first token, in its sequence


@helper
def list_tasks(
    threads: int, query_starts: np.ndarray, context_lens: np.ndarray, kv_heads: int,
    most_tokens: int,
) -> list[Task]:  # fmt: skip
    """In each task, tokens times KV heads is at most `most_tokens`."""
    count, tasks = len(context_lens), []
    # Few sequences are split by head, so that no thread is left idle.
    most_heads = kv_heads if count >= 2 * threads else max(1, kv_heads // threads)
    for s in range(count):
        start, end = query_starts[s], query_starts[s + 1]
        at_once = max(1, min(most_heads, most_tokens // max(1, end - start)))
        for kv_head in range(0, kv_heads, at_once):
            for first in range(start, end, most_tokens):
                heads, tokens = min(at_once, kv_heads - kv_head), min(most_tokens, end - first)
                tasks.append(Task(s, kv_head, heads, first, tokens, context_lens[s] - end + first))
    return tasks
