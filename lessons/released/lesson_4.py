"""What `learn.lesson(4)` gives to notebooks of the first release. Do not change it."""

import torch
from torch import Tensor

from minipaged import learn
from minipaged.learn import Attention, Decoder, Job, Layer, Run

# Before Transformers is imported, since that imports Triton and fixes how it will run.
TRITON = learn.triton_device()
lesson_3 = learn.lesson(3)
Memory, PagedCache, Sequence = lesson_3.Memory, lesson_3.PagedCache, lesson_3.Sequence


def absorb(
    best: Tensor, total: Tensor, mixed: Tensor, scores: Tensor, v: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Take in one block. scores: [keys]. v: [keys, head_size]. mixed: [head_size]."""
    new_best = torch.maximum(best, scores.max())
    shrink = torch.exp(best - new_best)
    weights = torch.exp(scores - new_best)
    return new_best, total * shrink + weights.sum(), mixed * shrink + weights @ v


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
