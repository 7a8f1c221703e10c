"""What `learn.lesson(6)` gives to notebooks of the first release. Do not change it."""

from minipaged import learn
from minipaged.learn import Decoder, Job, Run

lesson_3, lesson_4, lesson_5 = learn.lesson(3), learn.lesson(4), learn.lesson(5)
Memory, PagedCache, Sequence = lesson_3.Memory, lesson_3.PagedCache, lesson_3.Sequence


class CountingPool(lesson_3.BlockPool):
    def __init__(self, num_blocks: int) -> None:
        super().__init__(num_blocks)
        self.counts = [0] * num_blocks

    def allocate(self) -> int:
        block = super().allocate()
        self.counts[block] = 1
        return block

    def share(self, block: int) -> None:
        self.counts[block] += 1

    def free(self, block: int) -> None:
        self.counts[block] -= 1
        if self.counts[block] == 0:
            super().free(block)


class ForkingMemory(Memory):
    def __init__(self, cache: PagedCache) -> None:
        _, num_blocks, self.block_size, _, _ = cache.keys.shape
        self.pool, self.cache = CountingPool(num_blocks), cache

    def fork(self, parent: Sequence, token_ids: list[int]) -> Sequence:
        """`token_ids` must begin with the parent's stored tokens."""
        for block in parent.block_table:
            self.pool.share(block)
        return Sequence(list(token_ids), parent.num_computed, list(parent.block_table))


def generate_forks(model: Decoder, jobs: list[Job], memory_class: type[ForkingMemory]) -> Run:
    """For jobs whose prompts differ in their last token alone."""
    run, cache = Run(model, jobs), PagedCache(model, num_blocks=64, block_size=4)
    memory, parent = memory_class(cache), Sequence(jobs[0].prompt[:-1])
    memory.grow(parent)
    lesson_4.step(model, cache, [(parent, len(parent.token_ids))], lesson_4.cpu_attention)
    forks = [memory.fork(parent, job.prompt) for job in jobs]
    lesson_3.log(run, {0: parent.num_computed}, forks, cache.block_size)
    memory.free(parent)

    while active := run.active():
        for request in active:
            if not memory.grow(forks[request]):
                raise MemoryError("The pool is full.")
        lesson_4.step(model, cache, [(forks[r], 1) for r in active], lesson_4.cpu_attention)
        for request in active:
            run.outputs[request].append(forks[request].token_ids[-1])
        lesson_3.log(run, dict.fromkeys(active, 1), forks, cache.block_size)
        for request in filter(run.is_done, active):
            memory.free(forks[request])
    return run


class CopyingMemory(ForkingMemory):
    def grow(self, sequence: Sequence) -> bool:
        table = sequence.block_table
        last, filled = divmod(sequence.num_computed, self.block_size)
        if filled and self.pool.counts[table[last]] > 1:
            if self.pool.num_free == 0:
                return False
            shared, own = table[last], self.pool.allocate()
            for tensor in (self.cache.keys, self.cache.values):  # [layers, blocks, ...]
                tensor[:, own] = tensor[:, shared]
            table[last] = own
            self.pool.free(shared)
        return super().grow(sequence)


class CachingMemory(CopyingMemory):
    def __init__(self, cache: PagedCache) -> None:
        super().__init__(cache)
        self.block_of: dict[tuple[int, ...], int] = {}  # by prefix, oldest first

    def prefixes(self, sequence: Sequence, length: int) -> list[tuple[int, ...]]:
        ends = range(self.block_size, length + 1, self.block_size)
        return [tuple(sequence.token_ids[:end]) for end in ends]

    def look_up(self, sequence: Sequence) -> None:
        for prefix in self.prefixes(sequence, len(sequence.token_ids) - 1):  # rule 3
            if prefix not in self.block_of:
                break
            self.pool.share(self.block_of[prefix])
            sequence.block_table.append(self.block_of[prefix])
            sequence.num_computed = len(prefix)

    def remember(self, sequence: Sequence) -> None:
        for logical, prefix in enumerate(self.prefixes(sequence, sequence.num_computed)):  # rule 2
            if prefix not in self.block_of:
                self.block_of[prefix] = sequence.block_table[logical]
                self.pool.share(self.block_of[prefix])

    def evict(self) -> bool:
        built_on = {prefix[: -self.block_size] for prefix in self.block_of}
        for prefix, block in self.block_of.items():
            if self.pool.counts[block] == 1 and prefix not in built_on:
                self.pool.free(self.block_of.pop(prefix))
                return True
        return False

    def grow(self, sequence: Sequence) -> bool:
        is_new = not sequence.block_table
        if is_new:
            self.look_up(sequence)
        self.remember(sequence)
        while not super().grow(sequence):
            if not self.evict():
                if is_new:
                    self.free(sequence)  # it goes on waiting, and must hold nothing
                return False
        return True


def generate(model: Decoder, jobs: list[Job], num_blocks: int = 128, block_size: int = 4) -> Run:
    cache = PagedCache(model, num_blocks, block_size)
    return lesson_5.serve(model, jobs, lesson_5.schedule, 512, CachingMemory(cache), cache)
