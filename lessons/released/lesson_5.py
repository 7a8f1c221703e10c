"""What `learn.lesson(5)` gives to notebooks of the first release. Do not change it."""

from collections import deque

from minipaged import learn
from minipaged.learn import Decoder, Job, Policy, Run

lesson_4, lesson_3 = learn.lesson(4), learn.lesson(3)
Memory, PagedCache, Sequence = lesson_3.Memory, lesson_3.PagedCache, lesson_3.Sequence
Plan = lesson_4.Plan  # a list of (sequence, how many of its tokens to compute)


def new_pool(model: Decoder, num_blocks: int, block_size: int) -> tuple[Memory, PagedCache]:
    return Memory(num_blocks, block_size), PagedCache(model, num_blocks, block_size)


def serve(
    model: Decoder, jobs: list[Job], policy: Policy, budget: int, memory: Memory, cache: PagedCache
) -> Run:
    _, num_blocks, block_size, _, _ = cache.keys.shape
    if any(len(job.prompt) + job.max_new_tokens > num_blocks * block_size for job in jobs):
        raise ValueError("A request might not fit even alone, and would then wait for ever.")
    sequences = [Sequence(list(job.prompt)) for job in jobs]
    running, waiting = [], deque()
    run = Run(model, jobs)
    while active := run.active():
        waiting += [sequences[r] for r in active if sequences[r] not in [*running, *waiting]]
        plan = policy(running, waiting, memory, budget)
        lesson_4.step(model, cache, plan, lesson_4.cpu_attention)

        fed = {sequences.index(sequence): count for sequence, count in plan}
        for request in fed:
            run.outputs[request] = sequences[request].token_ids[len(jobs[request].prompt) :]
        lesson_3.log(run, fed, sequences, block_size)
        for request in filter(run.is_done, fed):
            running.remove(sequences[request])
            memory.free(sequences[request])
    return run


def pending(sequence: Sequence) -> int:
    """Known, but not stored: a whole prompt at first, then one token at a time."""
    return len(sequence.token_ids) - sequence.num_computed


def take_turns(running: list[Sequence], waiting: deque[Sequence], memory: Memory, _: int) -> Plan:
    sequence = waiting.popleft() if waiting else running.pop(0)  # newcomers first
    running.append(sequence)
    if not memory.grow(sequence):
        raise MemoryError("The pool is full.")
    return [(sequence, pending(sequence))]


def add_chunk(plan: Plan, sequence: Sequence, budget: int) -> None:
    left = budget - sum(count for _, count in plan)
    plan.append((sequence, min(pending(sequence), left)))


def admit(
    plan: Plan, running: list[Sequence], waiting: deque[Sequence], memory: Memory, budget: int
) -> None:
    while waiting and sum(count for _, count in plan) < budget and memory.grow(waiting[0]):
        running.append(waiting.popleft())
        add_chunk(plan, running[-1], budget)


def schedule(
    running: list[Sequence], waiting: deque[Sequence], memory: Memory, budget: int
) -> Plan:
    plan, was_running = [], len(running)
    for sequence in list(running):  # oldest first
        while sequence in running and not memory.grow(sequence):
            youngest = running.pop()
            memory.free(youngest)
            waiting.appendleft(youngest)
        if sequence in running:
            add_chunk(plan, sequence, budget)
    if len(running) == was_running:  # after a preemption, there is no room to offer
        admit(plan, running, waiting, memory, budget)
    return plan


def generate(
    model: Decoder, jobs: list[Job], budget: int = 64, num_blocks: int = 64, block_size: int = 4
) -> Run:
    return serve(model, jobs, schedule, budget, *new_pool(model, num_blocks, block_size))
