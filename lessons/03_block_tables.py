# %% [markdown]
# # Lesson 3: block tables
#
# So far a user's KV cache has been one unbroken stretch of memory. This lesson cuts it into small
# blocks that can lie anywhere, as an operating system does with a program's memory. It is the
# central idea of PagedAttention (Kwon et al., arXiv 2309.06180). We change only the storage here;
# the attention arithmetic stays as in lesson 1.
#
# **On Colab, or away from the repository:** this notebook needs only minipaged and matplotlib. Put
# a copy of the repository in a folder `src`, and first run `%pip install ./src matplotlib`.

# %% tags=["build"]
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from minipaged import learn
from minipaged.learn import Decoder, Job, Layer, Run, pictures

attention = learn.lesson(1).attention

# %%
MODEL = learn.model_name("openai-community/gpt2")  # or any GPT-2 or Llama-family model
model = learn.load(MODEL)

# %% [markdown]
# ## What lessons 1 and 2 left
#
# A slot is the room for one token's keys and values. How many of the slots we set aside hold one?
# These are lesson 2's users, with slightly longer answers.

# %%
texts = ["The capital of France is", "Hello,", "When the rain stopped, we walked to", "君達は"]
jobs = model.jobs(texts, max_new_tokens=[5, 12, 5, 9])
reserved, padded = learn.lesson(1).generate(model, jobs), learn.lesson(2).generate(model, jobs)
print(f"Reserving the context: {reserved.useful_share:.1%}")
print(f"A padded batch:        {padded.useful_share:.1%}")

# %% [markdown]
# **Predict.** Suppose memory is handed out four slots at a time, and only when a token needs it.
# What is the most that one user can waste?
#
# ## A pool of blocks
#
# We allocate all KV memory once, as a **pool** of equal **blocks**. Any block is as good as any
# other, so an allocator is just a list of the free ones.


# %% tags=["build"]
class BlockPool:
    def __init__(self, num_blocks: int) -> None:
        self.free_blocks = list(reversed(range(num_blocks)))

    @property
    def num_free(self) -> int:
        return len(self.free_blocks)

    def allocate(self) -> int:
        return self.free_blocks.pop()

    def free(self, block: int) -> None:
        self.free_blocks.append(block)


# %% [markdown]
# ## A table for each sequence
#
# A **sequence** is one user's tokens, prompt and answer together. Cut it into block-sized pieces,
# and number them 0, 1, 2: these are its **logical** blocks. Its **block table** lists the
# **physical** block of the pool in which each one lies.
#
# Keep two counts apart. A token is **known** once we have its id. It is **computed** once it has
# been through the model, and its keys and values are **stored**. A token that was just chosen is
# known but not yet stored.


# %% tags=["build"]
@dataclass(eq=False)  # two users may send the same text, and still be two
class Sequence:
    token_ids: list[int]  # known
    num_computed: int = 0  # how many of them are stored
    block_table: list[int] = field(default_factory=list)


class Memory:
    def __init__(self, num_blocks: int, block_size: int) -> None:
        self.pool = BlockPool(num_blocks)
        self.block_size = block_size

    def grow(self, sequence: Sequence) -> bool:
        """Get blocks for all its known tokens, or return False and change nothing."""
        needed = (len(sequence.token_ids) + self.block_size - 1) // self.block_size
        missing = needed - len(sequence.block_table)
        if missing > self.pool.num_free:
            return False
        sequence.block_table += [self.pool.allocate() for _ in range(missing)]
        return True

    def free(self, sequence: Sequence) -> None:
        while sequence.block_table:
            self.pool.free(sequence.block_table.pop())
        sequence.num_computed = 0


# %% [markdown]
# ## From a position to a slot
#
# Number the pool's slots straight through. To find a token's slot, divide its position by the block
# size: the quotient is its logical block, and the remainder its place within the block. This is the
# **slot mapping**.


# %% tags=["build"]
def slots_of(block_table: list[int], positions: Tensor, block_size: int) -> Tensor:
    physical_blocks = torch.tensor(block_table)[positions // block_size]
    return physical_blocks * block_size + positions % block_size


# %%
print("With the table [7, 2], positions 0 to 5 are in slots", end=" ")
print(slots_of([7, 2], torch.arange(6), block_size=4).tolist())

# %% [markdown]
# ## Storing, and reading back
#
# New keys and values go to their slots. Lesson 1's attention wants them side by side, so for now we
# **gather** them: copy the sequence's slots into a dense tensor. The pool starts full of NaN, so
# reading a wrong slot cannot go unnoticed.


# %% tags=["build"]
class PagedCache:
    def __init__(self, model: Decoder, num_blocks: int, block_size: int) -> None:
        shape = model.shape
        size = (shape.layers, num_blocks, block_size, shape.kv_heads, shape.head_size)
        self.keys, self.values = torch.full(size, torch.nan), torch.full(size, torch.nan)
        self.block_size = block_size

    def write(self, layer: Layer, slots: Tensor, k: Tensor, v: Tensor) -> None:
        # With blocks and their slots flattened into one axis, a slot is an index.
        self.keys[layer.number].flatten(0, 1)[slots] = k
        self.values[layer.number].flatten(0, 1)[slots] = v

    def gather(self, layer: Layer, slots: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self.keys[layer.number], self.values[layer.number]
        return keys.flatten(0, 1)[slots], values.flatten(0, 1)[slots]


def attend(
    cache: PagedCache, sequence: Sequence, layer: Layer, q: Tensor, k: Tensor, v: Tensor
) -> Tensor:
    positions = torch.arange(len(sequence.token_ids))
    slots = slots_of(sequence.block_table, positions, cache.block_size)
    new = slice(sequence.num_computed, None)
    cache.write(layer, slots[new], k, v)
    return attention(q, *cache.gather(layer, slots), positions[new], layer)


# %% [markdown]
# ## Generating
#
# Users take turns, one forward pass each, so they all draw on the pool as they grow. Prefill and
# decode have become the same thing: compute whatever is known but not yet stored.


# %% tags=["build"]
def log(run: Run, fed: dict[int, int], sequences: list[Sequence], block_size: int) -> None:
    """For the pictures."""
    tables = {r: (s.num_computed, list(s.block_table)) for r, s in enumerate(sequences)}
    stored = sum(sequence.num_computed for sequence in sequences)
    allocated = block_size * sum(len(sequence.block_table) for sequence in sequences)
    run.log(fed, stored, allocated, tables=tables, block_size=block_size)


def generate(model: Decoder, jobs: list[Job], num_blocks: int = 64, block_size: int = 4) -> Run:
    memory, cache = Memory(num_blocks, block_size), PagedCache(model, num_blocks, block_size)
    sequences = [Sequence(list(job.prompt)) for job in jobs]
    run = Run(model, jobs)
    while active := run.active():
        for request in active:
            sequence = sequences[request]
            if not memory.grow(sequence):
                raise MemoryError("The pool is full. Lesson 5 deals with that.")
            new_ids = sequence.token_ids[sequence.num_computed :]
            positions = torch.arange(sequence.num_computed, len(sequence.token_ids))
            logits = model.forward(new_ids, positions, partial(attend, cache, sequence), rows=[-1])
            sequence.num_computed += len(new_ids)
            sequence.token_ids.append(int(logits.argmax()))
            run.outputs[request].append(sequence.token_ids[-1])
            log(run, {request: len(new_ids)}, sequences, block_size)
            if run.is_done(request):
                memory.free(sequence)
    return run


# %%
paged = generate(model, jobs)
learn.check_parity(paged)
print(f"\nBlocks of 4: {paged.useful_share:.1%} of the slots set aside hold a token.")
held = [each for step in paged.steps for each in step.details["tables"].values()]
print(f"The most that one user ever wasted: {max(4 * len(table) - n for n, table in held)} slots.")

# %% [markdown]
# Here are two moments of that run, one pass apart. In the first, a sequence has filled its last
# block exactly. Its newest token is known (dashed), but lies outside every block: it needs no slot
# until it is computed. In the second, the sequence has taken the next free block.

# %%
allocated = [step.allocated for step in paged.steps]
growing = [tick for tick in range(1, len(allocated)) if allocated[tick] > allocated[tick - 1]]
takes_a_block = next((tick for tick in growing if tick >= len(jobs)), 1)  # after the prompts
learn.show(pictures.block_tables(paged, takes_a_block - 1), "3_tables_before")
learn.show(pictures.block_tables(paged, takes_a_block), "3_tables_after")

# %% [markdown]
# ## No more holes
#
# Could unbroken stretches do as well, if we knew every answer's length in advance? Give each of our
# users exactly what it will need, and look at the moment when A and C have left. Below that is our
# pool at the same moment.

# %%
needs = [len(job.prompt) + len(answer) - 1 for job, answer in zip(jobs, paged.outputs, strict=True)]
last_turn = max(tick for tick, step in enumerate(paged.steps) if step.fed.keys() & {0, 2})
moment = paged.steps[min(last_turn + 1, len(paged.steps) - 1)]
stretches, blocks = [], [None] * max(sum(needs), *allocated)
for request, (stored, table) in moment.details["tables"].items():
    stretches += [(request, i < stored) if table else None for i in range(needs[request])]
    for i in range(4 * len(table)):
        blocks[table[i // 4] * 4 + i % 4] = (request, i < stored)
stretches += [None] * (len(blocks) - len(stretches))
panels = {"Unbroken stretches, sized with hindsight": stretches, "Blocks of 4": blocks}
learn.show(pictures.memory(panels, per_row=min(48, len(blocks))), "3_fragmentation")

longest = max(map(len, "".join("x" if slot else "." for slot in stretches).split("x")))
print(f"Stretches: {stretches.count(None)} slots free, but the longest hole has {longest}.")
print(f"Blocks:    {blocks.count(None)} slots free, and one newcomer could use them all.")

# %% [markdown]
# Free memory that is in pieces too small to use is **external fragmentation**. Blocks have none.
# What remains is the empty end of each sequence's last block, **internal fragmentation**: always
# less than one block a user. So the block size sets the waste.

# %%
lengths = [stored for stored, _ in held if stored]
waste = {}
for size in (1, 2, 4, 8, 16, 32, 64, 128, 256):
    waste[size] = 100 * (1 - sum(lengths) / sum(-(-n // size) * size for n in lengths))
lines = {f"our sequences, of up to {max(lengths)} tokens": waste}
figure = pictures.curves("Slots set aside but empty", "block size", "%", lines, log_x=True)
learn.show(figure, "3_waste")

# %% [markdown]
# Why not blocks of one? Larger blocks mean shorter tables and longer runs of memory to read, which
# hardware likes. Real conversations have hundreds of tokens, so the usual size of 16 wastes little.
# Here is lesson 1's sum for Llama 2 7B on a 24 GB card again, with users who hold 300 tokens.

# %%
slots = (24e9 - 7e9 * 2) // (2 * 32 * 32 * 128 * 2)
print(f"Users that fit, reserving the context: {slots // 4096:.0f}")
print(f"Users that fit in blocks of 16:        {slots // (-(-300 // 16) * 16):.0f}")

# %% [markdown]
# ## Your allocator in the real engine
#
# `engine_with` builds the finished minipaged engine with one part swapped for yours.

# %%
llm = learn.engine_with(model, allocator=BlockPool, block_size=4, num_blocks=64, max_model_len=256)
learn.check_parity(learn.run_engine(llm, model, jobs))
print(f"\nThe engine called your allocator {llm.calls['allocator']} times.")

# %% [markdown]
# Here is the engine's own pool. It adds a **reference count**, the number of tables that point at a
# block, so that sequences which begin alike can share blocks. It also keeps released blocks *idle*,
# in case their contents are wanted again.
# vLLM has the same two ideas in `vllm/v1/core/block_pool.py`, and its counterpart of `Memory` in
# `vllm/v1/core/kv_cache_manager.py`.

# %%
learn.show_source("minipaged.memory.pool:BlockPool")

# %% [markdown]
# ## Exercises
#
# Replace the `raise` with your answer. Solutions are in `lessons/solutions/`.


# %% tags=["exercise"]
def slot_mapping(block_table: list[int], start: int, end: int, block_size: int) -> list[int]:
    """The slots of the tokens at positions `start` to `end - 1`, in plain Python."""
    raise NotImplementedError


learn.check(slot_mapping)


# %% tags=["exercise"]
def blocks_to_add(blocks_held: int, known_tokens: int, block_size: int) -> int:
    """How many more blocks a sequence needs to store all its known tokens. It may need none."""
    raise NotImplementedError


learn.check(blocks_to_add)

# %% [markdown]
# ## What is still wasted

# %%
written = sum(sum(step.fed.values()) for step in paged.steps)
gathered = sum(step.details["tables"][r][0] for step in paged.steps for r in step.fed)
print(f"To store {written} tokens, we copied {gathered} tokens' worth of K/V out of the pool.")

# %% [markdown]
# Memory is mended, but every pass copies a sequence's whole cache, and we are back to one user a
# pass. Lesson 4 teaches attention to read the blocks where they lie, and both problems go.
