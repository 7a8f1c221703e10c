# %% [markdown]
# # Lesson 4: the paged kernel
#
# Lesson 3 scattered the KV cache over blocks, then copied it back together for every pass. Here
# attention learns to read through the block table. Such a hand-written inner routine is called a
# **kernel**. We write it three times: in PyTorch to understand it, in Triton for a GPU, and
# compiled for the CPU. No GPU is needed.
#
# **On Colab, or away from the repository:** this notebook needs only minipaged and matplotlib. Put
# a copy of the repository in a folder `src`, and first run `%pip install ./src matplotlib`.

# %% tags=["build"]
from functools import partial

import torch
from torch import Tensor

from minipaged import learn
from minipaged.learn import Attention, Decoder, Job, Layer, Run, pictures

# Before Transformers is imported, since that imports Triton and fixes how it will run.
TRITON = learn.triton_device()
lesson_3 = learn.lesson(3)
Memory, PagedCache, Sequence = lesson_3.Memory, lesson_3.PagedCache, lesson_3.Sequence

# %%
MODEL = learn.model_name("openai-community/gpt2")  # or any GPT-2 or Llama-family model
model = learn.load(MODEL)

# %% [markdown]
# ## What lesson 3 left
#
# **Predict.** If an answer is twice as long, how much more does the gather copy?

# %%
for limit in (20, 40):
    run = lesson_3.generate(model, model.jobs(["Hello,"], limit))
    copied = sum(step.stored for step in run.steps) * model.kv_bytes_per_token
    print(f"{len(run.outputs[0])} new tokens: {copied / 1e6:.0f} MB gathered")

# %% [markdown]
# It grows with the square of the length. And each sequence needs a dense tensor of its own size, so
# users cannot share a pass without padding.
#
# ## Softmax, one block at a time
#
# Attention gives each key a score, and returns the mean of the values, weighted by `exp(score)`. A
# weighted mean is two running sums, so blocks can be taken one by one:
#
# > output = Σ exp(score) · value / Σ exp(score)
#
# But `exp` overflows float32 beyond 88. The usual cure is to subtract the best score from all of
# them, and we have not seen all of them yet. The **online softmax** subtracts the best *so far*.
# When a better one turns up, it scales both sums down to match. Below, `mixed` is the first sum,
# `total` the second, and `best` the highest score so far.


# %% tags=["build"]
def absorb(
    best: Tensor, total: Tensor, mixed: Tensor, scores: Tensor, v: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Take in one block. scores: [keys]. v: [keys, head_size]. mixed: [head_size]."""
    new_best = torch.maximum(best, scores.max())
    shrink = torch.exp(best - new_best)
    weights = torch.exp(scores - new_best)
    return new_best, total * shrink + weights.sum(), mixed * shrink + weights @ v


# %%
torch.manual_seed(0)
scores, v = 100 + torch.randn(12) + torch.arange(12) / 2, torch.randn(12, 5)  # rising, and large
best, total, mixed = torch.tensor(-torch.inf), torch.tensor(0.0), torch.zeros(5)
for first in (0, 4, 8):
    old_best, block = best, slice(first, first + 4)
    best, total, mixed = absorb(best, total, mixed, scores[block], v[block])
    shrink = torch.exp(old_best - best)
    print(f"Keys {first} to {first + 3}: best {best:.2f}, earlier sums scaled by {shrink:.2f}")
torch.testing.assert_close(mixed / total, scores.softmax(dim=0) @ v)
print("The result equals an ordinary softmax's.")

# %% [markdown]
# ## One program for each token and head
#
# A GPU runs thousands of copies of one small function at once. Each copy is a **program**. Ours
# takes one head of one token, and walks along that token's block table. It needs only the table
# and the token's position, which says where to stop.


# %% tags=["build"]
def program(
    q: Tensor, keys: Tensor, values: Tensor, table: list[int], position: int, window: int
) -> Tensor:
    """q: [head_size], already scaled. keys, values: [blocks, block_size, head_size]."""
    block_size = keys.shape[1]
    oldest = max(0, position + 1 - window)  # 0, unless the model has a sliding window
    best, total, mixed = torch.tensor(-torch.inf), torch.tensor(0.0), torch.zeros_like(q)
    for logical in range(oldest // block_size, position // block_size + 1):
        block, first = table[logical], logical * block_size  # the lookup that makes it paged
        visible = slice(max(0, oldest - first), position + 1 - first)
        k, v = keys[block, visible], values[block, visible]  # views: nothing is copied
        best, total, mixed = absorb(best, total, mixed, k @ q, v)
    return mixed / total


def twin_attention(
    q: Tensor,  # [tokens, heads, head_size]
    keys: Tensor,  # [blocks, block_size, kv_heads, head_size]: one layer of the pool
    values: Tensor,
    tables: Tensor,  # [tokens, most blocks]: the block table of each token's sequence
    positions: Tensor,  # [tokens]
    scale: float,
    window: int,
) -> Tensor:
    """The PyTorch twin of the GPU kernel: the same programs, one after another."""
    out, group = torch.empty_like(q), q.shape[1] // keys.shape[2]
    for token, (table, position) in enumerate(
        zip(tables.tolist(), positions.tolist(), strict=True)
    ):
        for head in range(q.shape[1]):
            k, v = keys[:, :, head // group], values[:, :, head // group]
            out[token, head] = program(q[token, head] * scale, k, v, table, position, window)
    return out


# %% [markdown]
# ## A flat batch
#
# No program cares what the other rows are. So the batch need not be a rectangle: lay every user's
# new tokens end to end, a whole prompt from one and a single token from the next. The rest of the
# model already treats each row by itself. This is a **flat batch**, and it has no PAD.
#
# A **plan** says how many tokens each sequence computes in a pass.


# %% tags=["build"]
Plan = list[tuple[Sequence, int]]


def flatten(plan: Plan, block_size: int) -> tuple[list[int], Tensor, Tensor, Tensor]:
    """For each row of the batch: its token id, position, slot and block table."""
    width = max(len(sequence.block_table) for sequence, _ in plan)
    token_ids, positions, slots, tables = [], [], [], []
    for sequence, count in plan:
        table, start = sequence.block_table, sequence.num_computed
        token_ids += sequence.token_ids[start : start + count]
        positions.append(torch.arange(start, start + count))
        slots.append(lesson_3.slots_of(table, positions[-1], block_size))
        tables += [table + [0] * (width - len(table))] * count  # no program reads the filler
    return token_ids, torch.cat(positions), torch.cat(slots), torch.tensor(tables)


def step(model: Decoder, cache: PagedCache, plan: Plan, attention: Attention) -> None:
    """One forward pass. A sequence whose known tokens are all stored gains a new one."""
    token_ids, positions, slots, tables = flatten(plan, cache.block_size)

    def attend(layer: Layer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        cache.write(layer, slots, k, v)  # first, as a token attends to itself too
        keys, values = cache.keys[layer.number], cache.values[layer.number]
        return attention(q, keys, values, tables, positions, layer.scale, layer.window)

    last_rows = torch.tensor([count for _, count in plan]).cumsum(dim=0) - 1
    logits = model.forward(token_ids, positions, attend, rows=last_rows.tolist())
    for (sequence, count), row in zip(plan, logits, strict=True):
        sequence.num_computed += count
        if sequence.num_computed == len(sequence.token_ids):
            sequence.token_ids.append(int(row.argmax()))


# %% [markdown]
# Here is a small batch to test kernels on: A decodes at position 9, and B brings a prompt of six
# tokens. Its pool is NaN except where their tokens are. The picture spies on the tables, to show
# which blocks the programs of one head really read.

# %%
plan = [(Sequence([0] * 10, 9, [5, 1, 6]), 1), (Sequence([0] * 6, 0, [3, 0]), 6)]
_, positions, slots, tables = flatten(plan, block_size=4)
print(f"positions {positions.tolist()}\nslots     {slots.tolist()}")

q, keys, values = torch.randn(7, 4, 24), *torch.full((2, 8, 4, 2, 24), torch.nan)
expected = []
for (sequence, count), rows in zip(plan, q.split([1, 6]), strict=True):
    every = torch.arange(len(sequence.token_ids))
    k, v = torch.randn(2, len(every), 2, 24)
    where = lesson_3.slots_of(sequence.block_table, every, 4)
    keys.flatten(0, 1)[where], values.flatten(0, 1)[where] = k, v
    expected.append(learn.lesson(1).attention(rows, k, v, every[-count:], Layer(0, 0.2, 99)))


def test(attention: Attention) -> None:
    out = attention(q, keys, values, tables, positions, 0.2, 99)
    torch.testing.assert_close(out, torch.cat(expected))
    print(f"{attention.__name__} equals lesson 1's dense attention.")


test(twin_attention)


# %%
class Spy(list):
    """A block table that notes which physical blocks it is asked for."""

    def __getitem__(self, logical: int) -> int:
        reads[-1].append(super().__getitem__(logical))
        return reads[-1][-1]


reads = []
for token, position in enumerate(positions.tolist()):
    reads.append([])
    program(q[token, 0], keys[:, :, 0], values[:, :, 0], Spy(tables[token].tolist()), position, 99)
owners = list(zip([0] + [1] * 6, positions.tolist(), strict=True))
learn.show(pictures.block_reads(reads, owners, num_blocks=8), "4_block_reads")

# %% [markdown]
# ## The same program in Triton
#
# **Triton** compiles Python-like programs for a GPU. Without one, its **interpreter** runs them on
# the CPU, with the right results and at no useful speed. Where Triton is not installed (macOS,
# Windows) the next cells say so and are skipped; read them beside the twin. That also happens if
# Transformers was imported before this notebook's first cell: restart the kernel.
#
# **Step 1: read through the table.** A Triton program gets no tensors, only a **pointer** to each
# one's first element. It adds offsets, and loads a **tile**, a small array of fixed size, all at
# once. A tile's sides must be powers of two, so a **mask** turns off the surplus. In this warm-up,
# each program copies one logical block: lesson 3's gather, for one last time.

# %% tags=["build"]
if TRITON:
    import triton
    import triton.language as tl

    @triton.jit
    def gather_kernel(
        out: tl.tensor, pool: tl.tensor, table: tl.tensor, SIZE: tl.constexpr, TILE: tl.constexpr
    ) -> None:
        logical = tl.program_id(0)  # which copy of this function are we?
        block = tl.load(table + logical)
        offsets = tl.arange(0, TILE)
        numbers = tl.load(pool + block * SIZE + offsets, mask=offsets < SIZE)
        tl.store(out + logical * SIZE + offsets, numbers, mask=offsets < SIZE)


# %%
if TRITON:
    pool, table = torch.arange(24.0).view(8, 3).to(TRITON), torch.tensor([5, 1, 6]).to(TRITON)
    out = torch.empty(3, 3, device=TRITON)
    gather_kernel[(3,)](out, pool, table, SIZE=3, TILE=4)  # [(3,)] launches three programs
    torch.testing.assert_close(out, pool[table])
    print(f"Blocks 5, 1 and 6, read {'on the GPU' if TRITON == 'cuda' else 'in the interpreter'}:")
    print(out.tolist())
else:
    print("Skipped, as Triton is not available: the gather kernel.")

# %% [markdown]
# **Step 2: the online softmax.** It is `absorb`, with `tl` for `torch`.

# %% tags=["build"]
if TRITON:

    @triton.jit
    def absorb_tile(
        best: tl.tensor, total: tl.tensor, mixed: tl.tensor, scores: tl.tensor, v: tl.tensor
    ) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
        new_best = tl.maximum(best, tl.max(scores, 0))
        shrink = tl.exp(best - new_best)
        weights = tl.exp(scores - new_best)
        mixed = mixed * shrink + tl.sum(weights[:, None] * v, 0)
        return new_best, total * shrink + tl.sum(weights, 0), mixed


# %% [markdown]
# **Step 3: walk the table.** It is `program`, with a mask wherever that took a slice. The mask has
# to guard the *load* of the values as well as the scores: an unused slot may hold NaN, and a weight
# of 0 times NaN is still NaN.
#
# The offsets are the hard part. A tensor is one flat run of numbers, so `q[token, head, d]` lies at
# `(token * heads + head) * head_size + d`: that is `ours`. The pool's `[slot, kv_head, d]` is found
# in the same way: that is `where`.

# %% tags=["build"]
if TRITON:

    @triton.jit
    def attention_kernel(
        out: tl.tensor,
        q: tl.tensor,
        keys: tl.tensor,
        values: tl.tensor,
        tables: tl.tensor,
        positions: tl.tensor,
        table_width: int,
        window: int,
        KV_HEADS: tl.constexpr,  # a constexpr is fixed when the kernel is compiled
        GROUP: tl.constexpr,
        HEAD_SIZE: tl.constexpr,
        BLOCK_SIZE: tl.constexpr,
        DIMS: tl.constexpr,  # HEAD_SIZE and BLOCK_SIZE, rounded up to powers of two
        SLOTS: tl.constexpr,
    ) -> None:
        token, head = tl.program_id(0), tl.program_id(1)
        dim, offset = tl.arange(0, DIMS), tl.arange(0, SLOTS)
        ours = (token * KV_HEADS * GROUP + head) * HEAD_SIZE + dim
        query = tl.load(q + ours, mask=dim < HEAD_SIZE, other=0.0)
        position = tl.load(positions + token)
        oldest = tl.maximum(position + 1 - window, 0)

        best, total, mixed = float("-inf"), 0.0, tl.zeros([DIMS], tl.float32)
        logical = oldest // BLOCK_SIZE
        while logical * BLOCK_SIZE <= position:
            block = tl.load(tables + token * table_width + logical)
            key_position = logical * BLOCK_SIZE + offset
            visible = (offset < BLOCK_SIZE) & (key_position >= oldest) & (key_position <= position)
            slot = block * BLOCK_SIZE + offset
            where = (slot[:, None] * KV_HEADS + head // GROUP) * HEAD_SIZE + dim[None, :]
            mask = visible[:, None] & (dim < HEAD_SIZE)[None, :]
            k = tl.load(keys + where, mask=mask, other=0.0)  # [SLOTS, DIMS]
            v = tl.load(values + where, mask=mask, other=0.0)
            scores = tl.where(visible, tl.sum(k * query[None, :], 1), float("-inf"))
            best, total, mixed = absorb_tile(best, total, mixed, scores, v)
            logical += 1
        tl.store(out + ours, mixed / total, mask=dim < HEAD_SIZE)


def triton_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    tables: Tensor,
    positions: Tensor,
    scale: float,
    window: int,
) -> Tensor:
    (tokens, heads, head_size), (_, block_size, kv_heads, _) = q.shape, keys.shape
    # Our model is on the CPU. A real engine keeps everything on the GPU, and copies nothing here.
    inputs = [x.contiguous().to(TRITON) for x in (q * scale, keys, values, tables, positions)]
    out = torch.empty_like(inputs[0])
    sizes = kv_heads, heads // kv_heads, head_size, block_size
    padded = triton.next_power_of_2(head_size), triton.next_power_of_2(block_size)
    attention_kernel[(tokens, heads)](out, *inputs, tables.shape[1], window, *sizes, *padded)
    return out.cpu()


# %%
if TRITON:
    test(triton_attention)
else:
    print("Skipped, as Triton is not available: the test of the attention kernel.")

# %% [markdown]
# ## And compiled for the CPU
#
# The twin and the interpreter both spend their time in Python. **Numba** compiles Python loops to
# machine code, so here is the program once more, taking one key at a time.

# %% tags=["build"]
import numba
import numpy as np
from numpy import ndarray


@numba.njit(fastmath={"reassoc", "contract"})  # sums may be reordered, to use vector instructions
def cpu_kernel(
    q: ndarray, keys: ndarray, values: ndarray, tables: ndarray, positions: ndarray, window: int
) -> ndarray:
    tokens, heads, head_size = q.shape
    block_size, group = keys.shape[1], heads // keys.shape[2]
    out = np.zeros_like(q)
    for token, head in np.ndindex(tokens, heads):
        best, total, mixed = -np.inf, 0.0, out[token, head]
        for position in range(max(0, positions[token] + 1 - window), positions[token] + 1):
            where = tables[token, position // block_size], position % block_size, head // group
            k, v, score = keys[where], values[where], np.float32(0)
            for d in range(head_size):
                score += q[token, head, d] * k[d]
            new_best = max(best, score)
            shrink, weight = np.exp(best - new_best), np.exp(score - new_best)
            for d in range(head_size):
                mixed[d] = mixed[d] * shrink + weight * v[d]
            best, total = new_best, total * shrink + weight
        mixed /= total
    return out


def cpu_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    tables: Tensor,
    positions: Tensor,
    scale: float,
    window: int,
) -> Tensor:
    arrays = [x.contiguous().numpy() for x in (q * scale, keys, values, tables, positions)]
    return torch.from_numpy(cpu_kernel(*arrays, window))


# %%
test(cpu_attention)

# %% [markdown]
# ## Generating
#
# As in lesson 2, a batch is whoever is here when the last one ends. But now a finished sequence
# simply drops out, and its blocks go back to the pool.


# %% tags=["build"]
def generate(
    model: Decoder,
    jobs: list[Job],
    attention: Attention = cpu_attention,
    num_blocks: int = 64,
    block_size: int = 4,
) -> Run:
    memory, cache = Memory(num_blocks, block_size), PagedCache(model, num_blocks, block_size)
    sequences = [Sequence(list(job.prompt)) for job in jobs]
    run = Run(model, jobs)
    while batch := run.active():
        while batch := [request for request in batch if not run.is_done(request)]:
            if not all(memory.grow(sequences[request]) for request in batch):
                raise MemoryError("The pool is full. Lesson 5 deals with that.")
            fed = {r: len(sequences[r].token_ids) - sequences[r].num_computed for r in batch}
            step(model, cache, [(sequences[r], count) for r, count in fed.items()], attention)
            for request in batch:
                run.outputs[request].append(sequences[request].token_ids[-1])
            lesson_3.log(run, fed, sequences, block_size)
            for request in filter(run.is_done, batch):
                memory.free(sequences[request])
    return run


# %%
texts = ["The capital of France is", "Hello,", "夏目漱石の代表作は", "君達は"]
jobs = model.jobs(texts, max_new_tokens=[5, 12, 6, 9])
flat = generate(model, jobs)
print("Compiled for the CPU:")
learn.check_parity(flat)
print(f"Rows in each pass: {[sum(each.fed.values()) for each in flat.steps]}\n")

few = model.jobs(["Cats are", "Hi"], max_new_tokens=2)  # these two are slow
print("The PyTorch twin:")
learn.check_parity(generate(model, few, twin_attention))
if TRITON:
    print("Triton:")
    learn.check_parity(generate(model, few, triton_attention))
else:
    print("Skipped, as Triton is not available: generating with the Triton kernel.")

# %% [markdown]
# **Predict.** For one decode at position 1,000, how many bytes does lesson 3's attention allocate,
# and how many does the kernel? PyTorch's profiler can count them.

# %%
from torch.profiler import profile

shape, layer = model.shape, Layer(0, 0.1, 1024)
cache, long = PagedCache(model, 63, 16), Sequence([0] * 1001, 1000, torch.randperm(63).tolist())
one_q, one_kv = torch.ones(1, shape.heads, shape.head_size), torch.ones(1, *cache.keys.shape[3:])
arguments = (
    one_q,
    cache.keys[0],
    cache.values[0],
    torch.tensor([long.block_table]),
    torch.tensor([1000]),
)
for name, call in [
    ("gather, then attend", partial(lesson_3.attend, cache, long, layer, one_q, one_kv, one_kv)),
    ("paged kernel", partial(cpu_attention, *arguments, layer.scale, layer.window)),
]:
    with profile(profile_memory=True) as profiler:
        call()
    allocated = sum(max(0, event.self_cpu_memory_usage) for event in profiler.events())
    print(f"{name:>20}: {allocated / 1e3:>8,.0f} KB of new tensors, in one layer")
print(f"{'its K/V':>20}: {1001 * model.kv_bytes_per_token / shape.layers / 1e3:>8,.0f} KB")

# %% [markdown]
# The gather copies every key and value, and lesson 1's `repeat_interleave` copies them again. The
# kernel needs only a scaled query, and one row of output that the profiler does not see.
#
# ## Your kernel in the real engine

# %%
llm = learn.engine_with(model, attention=cpu_attention, num_blocks=16, max_model_len=256)
learn.check_parity(learn.run_engine(llm, model, jobs))
print(f"\nThe engine called your kernel {llm.calls['attention']} times.")

# %% [markdown]
# The engine's own Triton kernel has the same walk, in its part 3. It adds speed. A program takes
# several tokens, and all the query heads of a KV head, so each loaded key serves many rows and the
# products run on the GPU's matrix units (`tl.dot`). A long context can be split among programs and
# merged, as in the first exercise. vLLM's counterpart is behind
# `vllm/v1/attention/backends/triton_attn.py`. The tuned CPU kernel is in
# `minipaged_kernels/cpu/attention.py`.

# %%
learn.show_source("minipaged_kernels.gpu.attention:attend")

# %% [markdown]
# ## Exercises
#
# Replace the `raise` with your answer. Solutions are in `lessons/solutions/`.


# %% tags=["exercise"]
def merge_halves(
    best_a: Tensor, total_a: Tensor, out_a: Tensor, best_b: Tensor, total_b: Tensor, out_b: Tensor
) -> Tensor:
    """Two programs each walked half of a context. Return the output for the whole of it.

    best, total: scalars, as in `absorb`; scores may be large. out: [head_size], `mixed / total`.
    """
    raise NotImplementedError


learn.check(merge_halves)


# %% tags=["exercise"]
def blocks_in_window(table: list[int], position: int, block_size: int, window: int) -> list[int]:
    """The physical blocks, in order, that hold the last `window` keys up to and with `position`."""
    raise NotImplementedError


learn.check(blocks_in_window)

# %% [markdown]
# ## What is still wasted

# %%
late = generate(model, model.jobs(texts, [5, 12, 6, 9], arrivals=[0, 0, 1, 3]))
print(f"C arrives one pass late, and needs {late.first_token_delay(2)} passes for its first token.")

# %% [markdown]
# No padding, no copies and little empty memory, yet latecomers still wait for the whole batch. Now
# that is only habit: nothing stops a new prompt from joining the very next pass. Lesson 5 lets it.
