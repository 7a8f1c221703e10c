"""What `learn.lesson(7)` gives to notebooks of the first release. Do not change it."""

from collections import deque

from minipaged import learn
from minipaged.learn import Decoder, Job, Policy, Run

lesson_5 = learn.lesson(5)
Memory, PagedCache, Sequence = lesson_5.Memory, lesson_5.PagedCache, lesson_5.Sequence
Plan = lesson_5.Plan


def reserving(guess: int, slots: int, context: int) -> Policy:
    reserved: dict[Sequence, int] = {}

    def policy(
        running: list[Sequence], waiting: deque[Sequence], memory: Memory, budget: int
    ) -> Plan:
        let_in = deque()
        for sequence in list(waiting):
            reserved.setdefault(sequence, min(len(sequence.token_ids) + guess, context))
            others = [*running, *let_in]
            if others and sum(reserved[each] for each in [*others, sequence]) > slots:
                break
            let_in.append(waiting.popleft())
        plan = lesson_5.schedule(running, let_in, memory, budget)
        waiting.extendleft(reversed(let_in))  # those that it left out, or preempted
        return plan

    return policy


class Swapping:
    def __init__(self, memory: Memory, cache: PagedCache, host_blocks: int) -> None:
        self.memory, self.cache, self.host_blocks = memory, cache, host_blocks
        self.saved = {}

    def free(self, sequence: Sequence) -> None:
        table = sequence.block_table
        if len(table) <= self.host_blocks:
            self.host_blocks -= len(table)
            keys, values = self.cache.keys[:, table].cpu(), self.cache.values[:, table].cpu()
            self.saved[sequence] = sequence.num_computed, len(table), keys, values
        self.memory.free(sequence)

    def grow(self, sequence: Sequence) -> bool:
        if not self.memory.grow(sequence):
            return False
        if sequence in self.saved:
            sequence.num_computed, count, keys, values = self.saved.pop(sequence)
            table = sequence.block_table[:count]
            self.cache.keys[:, table], self.cache.values[:, table] = keys, values
            self.host_blocks += count
        return True


def generate(
    model: Decoder,
    jobs: list[Job],
    guess: int = 0,
    host_blocks: int = 0,
    num_blocks: int = 12,
    block_size: int = 4,
) -> Run:
    memory, cache = lesson_5.new_pool(model, num_blocks, block_size)
    swapping = Swapping(memory, cache, host_blocks)
    choose = reserving(guess, num_blocks * block_size, model.context)

    def policy(running: list[Sequence], waiting: deque[Sequence], _: Memory, budget: int) -> Plan:
        return choose(running, waiting, swapping, budget)

    return lesson_5.serve(model, jobs, policy, 64, memory, cache)
