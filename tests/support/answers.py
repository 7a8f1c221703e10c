"""For each part, a right answer in another style than the lesson's, and wrong ones made from it.

A wrong answer is (text of the right one, its replacement, words that the hint must have).
"""

ANSWERS = {}


def answer(name, source, *wrong):
    ANSWERS[name] = source.strip(), wrong


answer(
    "rms_norm",
    """
def rms_norm(x, weight, eps):
    size = (x * x).sum(1, keepdim=True) / x.shape[1]
    return weight * x * (size + eps) ** -0.5
""",
    (" / x.shape[1]", "", "not their sum"),
    ("* (size + eps) ** -0.5", "/ (size**0.5 + eps)", "before the square root"),
    ("weight * x", "x", "by `weight`"),
    ("return weight * x *", "x *= weight\n    return x *", "changed `x`"),
)
answer(
    "mlp",
    """
def silu(x):
    return x * torch.sigmoid(x)


def mlp(x, gate, up, down):
    return F.linear(silu(F.linear(x, gate)) * F.linear(x, up), down)
""",
    ("x * torch.sigmoid(x)", "x.clamp(min=0)", "is `F.silu`"),
    ("gate, up, down):", "up, gate, down):", "not on `up`'s"),
    (")) * F.linear(x, up)", ") * F.linear(x, up))", "comes before"),
)
answer(
    "grouped_query_attention",
    """
def grouped_query_attention(q, k, v, scale):
    which = [h * k.shape[1] // q.shape[1] for h in range(q.shape[1])]
    scores = torch.einsum("ihd,jhd->hij", q, k[:, which]) * scale
    seen = torch.ones(len(q), len(q)).tril() > 0
    weights = torch.where(seen, scores, float("-inf")).softmax(2)
    return torch.einsum("hij,jhd->ihd", weights, v[:, which])
""",
    (".tril()", "", "must not see later"),
    ("h * k.shape[1] // q.shape[1]", "h % k.shape[1]", "Neighbouring"),
    ('float("-inf")', "0.0", "minus infinity"),
    (" * scale", "", "by `scale`"),
)
answer(
    "rope",
    """
def rope(x, positions, theta):
    half = x.shape[-1] // 2
    angles = torch.outer(positions.float(), 1 / theta ** (torch.arange(half) / half))
    turn = torch.polar(torch.ones_like(angles), angles)[:, None]
    turned = torch.complex(x[..., :half], x[..., half:]) * turn
    return torch.cat([turned.real, turned.imag], 2)
""",
    ("positions.float()", "torch.arange(len(x)).float()", "need not start at 0"),
    (") * turn", ") / turn", "wrong way"),
    ("/ half))", "/ x.shape[-1]))", "number of pairs"),
    ("1 / theta", "theta", "negative"),
)
answer(
    "attention",
    """
def attention(q, k, v, positions, scale):
    out = torch.empty_like(q)
    for i, position in enumerate(positions.tolist()):
        for head in range(q.shape[1]):
            kv = head // (q.shape[1] // k.shape[1])
            weights = torch.softmax(k[: position + 1, kv] @ q[i, head] * scale, 0)
            out[i, head] = weights @ v[: position + 1, kv]
    return out
""",
    ("positions.tolist()", "range(len(q))", "not at position 0"),
    (": position + 1", ":", "must not see later"),
    (" * scale", " / q.shape[2] ** 0.5", "that you are given"),
    ("head // (q.shape[1] // k.shape[1])", "head % k.shape[1]", "repeat_interleave"),
)
answer(
    "attend_over_cache",
    """
def attend_over_cache(cache, positions, layer, q, k, v):
    n, start = layer.number, positions[0].item()
    end = start + len(k)
    cache.keys[n, start:end] = k
    cache.values[n, start:end] = v
    return attention(q, cache.keys[n, :end], cache.values[n, :end], positions, layer.scale)
""",
    ("[n, :end]", "[n]", "only the filled slots"),
    ("layer.number", "0", "Each layer"),
    ("cache.keys[n, :end], cache.values[n, :end]", "k, v", "stored ones too"),
)
answer(
    "decode",
    """
def decode(model, cache, prompt, max_new_tokens):
    text, done = list(prompt), 0
    while len(text) < len(prompt) + max_new_tokens:
        at = torch.arange(len(text))[done:]
        attend = lambda *a: attend_over_cache(cache, at, *a)
        logits = model.forward(text[done:], at, attend, list(range(len(at))))
        done = len(text)
        text.append(logits[-1].argmax().item())
        yield text[-1]
        if text[-1] in model.end_tokens:
            break
""",
    ("done = len(text)", "done = 0", "only the newest"),
    ("break", "pass", "end_tokens"),
    ("torch.arange(len(text))[done:]", "torch.arange(len(text) - done)", "follows those"),
    ("logits[-1]", "logits[0]", "last row"),
    (".item()", "", "[tensor(9)], but should be [9]"),
)
answer(
    "left_pad",
    """
def left_pad(prompts):
    lengths = torch.tensor([len(p) for p in prompts])
    ids = torch.stack([F.pad(torch.tensor(p), (max(lengths) - len(p), 0)) for p in prompts])
    return ids, (torch.arange(max(lengths)).flip(0) < lengths[:, None]).long()
import torch.nn.functional as F
""",
    ("(torch.arange(max(lengths)).flip(0) < lengths[:, None])", "(ids != PAD)", "token 0"),
    (" < lengths", " >= lengths", "1 for a real token"),
    (".long()", ".float()", "integer tensor"),
    (".long()", "", "dtype torch.bool"),
)
answer(
    "positions_of",
    """
def positions_of(mask):
    return torch.tensor([[sum(row[:i]) * row[i] for i in range(len(row))] for row in mask.tolist()])
""",
    ("row[:i]", "row[: i + 1]", "start at 0"),
    ("sum(row[:i])", "i", "not the columns"),
    ("sum(row[:i]) * row[i]", "sum(row[: i + 1]) - 1", "A PAD's position"),
)
answer(
    "next_column",
    """
def next_column(mask, chosen, is_done):
    ids = chosen.clone()
    ids[is_done] = PAD
    return ids.unsqueeze(1), torch.hstack([mask, 1 - is_done.long().unsqueeze(1)])
""",
    (".clone()", "", "changed `chosen`"),
    ("1 - is_done.long()", "(ids != 0).long()", "may choose the token 0"),
    ("1 - is_done", "is_done", "*not* done"),
    ("ids.unsqueeze(1),", "ids,", "a column"),
)
answer(
    "BlockPool",
    """
import heapq


class BlockPool:
    def __init__(self, num_blocks):
        self.heap = list(range(num_blocks))

    num_free = property(lambda self: len(self.heap))

    def allocate(self):
        if self.num_free == 0:
            raise MemoryError
        return heapq.heappop(self.heap)

    def free(self, block):
        heapq.heappush(self.heap, block)
""",
    ("range(num_blocks)", "range(1, num_blocks + 1)", "the ints 0 to"),
    ("heapq.heappop(self.heap)", "self.heap[0]", "`num_free` is"),
    ("heappush(self.heap, block)", "heappush(self.heap, len(self.heap))", "still holds"),
    ("raise MemoryError", "return None", "must raise MemoryError"),
    ("self.heap", "self.free", "hides the method"),
    ("self.heap = ", "BlockPool.heap = ", "share their state"),
)
answer(
    "grow",
    """
def grow(sequence, pool, block_size):
    taken = []
    while (len(sequence.block_table) + len(taken)) * block_size < len(sequence.token_ids):
        if pool.num_free == 0:
            for block in taken:
                pool.free(block)
            return False
        taken.append(pool.allocate())
    sequence.block_table = sequence.block_table + taken
    return True
""",
    ("size < len", "size <= len", "exactly"),
    ("pool.free(block)", "sequence.block_table.append(block)", "take none at all"),
    ("len(sequence.token_ids)", "sequence.num_computed", "*known*"),
    ("pool.num_free", "len(pool.heap)", "may rely only on"),
    ("    return True", "", "`return` missing"),
)
answer(
    "slots_of",
    """
def slots_of(block_table, positions, block_size):
    every = [b * block_size + i for b in block_table for i in range(block_size)]
    return torch.tensor([every[p] for p in positions])
""",
    ("in block_table", "in range(len(block_table))", "in the table"),
    ("b * block_size", "b", "times the block size"),
    (" + i", "", "offset"),
    ("torch.tensor", "", "should be a Tensor"),
)
answer(
    "PagedCache",
    """
class PagedCache:
    def __init__(self, model, num_blocks, block_size):
        s = model.shape
        size = s.layers, num_blocks, block_size, s.kv_heads, s.head_size
        self.keys = torch.full(size, torch.nan)
        self.values = self.keys.clone()
        self.num_blocks, self.block_size = num_blocks, block_size

    def at(self, layer, slots):
        return layer, slots // self.block_size, slots % self.block_size

    def write(self, layer, slots, k, v):
        self.keys[self.at(layer, slots)] = k
        self.values[self.at(layer, slots)] = v

    def gather(self, layer, slots):
        return self.keys[self.at(layer, slots)], self.values[self.at(layer, slots)]
""",
    (")] = ", ")][:] = ", "is a copy"),
    ("return layer,", "return 0,", "Each layer"),
    (")] = v", ")] = k", "takes `v`"),
)
answer(
    "absorb",
    """
def absorb(best, total, mixed, scores, v):
    top = torch.cat([best.unsqueeze(2), scores], 2).max(2).values
    old, new = (best - top).exp(), (scores - top.unsqueeze(2)).exp()
    return top, old * total + new.sum(2), old.unsqueeze(2) * mixed + torch.bmm(new, v)
""",
    ("[best.unsqueeze(2), scores]", "[scores]", "higher of the old best"),
    ("old.unsqueeze(2) * mixed", "mixed", "old `mixed`"),
    ("old * total", "total", "old `total`"),
    ("best - top", "top - best", "at most 1"),
)
answer(
    "walk_table",
    """
def walk_table(q, keys, values, block_table, context_len, scale):
    n, heads, _ = q.shape
    size = keys.shape[1]
    kv = torch.arange(heads) // (heads // keys.shape[2])
    zeros = torch.zeros(heads, n, q.shape[2])
    sums = torch.full((heads, n), -torch.inf), zeros[..., 0], zeros
    for logical, block in enumerate(block_table):
        at = logical * size + torch.arange(size)
        used = at < context_len
        if not used.any():
            break
        scores = torch.einsum("qhd,khd->hqk", q, keys[block][used][:, kv]) * scale
        scores[:, at[used] > context_len - n + torch.arange(n)[:, None]] = -torch.inf
        sums = absorb(*sums, scores, values[block][used][:, kv].permute(1, 0, 2))
    return (sums[2] / sums[1].unsqueeze(2)).permute(1, 0, 2)
""",
    ("s[block]", "s[logical]", "in the table"),
    ("context_len - n + ", "", "do not start at 0"),
    (" / sums[1].unsqueeze(2)", "", "Divide `mixed`"),
    ("n), -torch.inf)", "n), 0.0)", "starts at minus infinity"),
    ("    size =", "    keys = keys.clone()\n    size =", "one block at a time"),
)
answer(
    "flatten",
    """
from itertools import accumulate

from torch.nn.utils.rnn import pad_sequence


def flatten(plan, block_size):
    spans = [(s, s.num_computed + torch.arange(n)) for s, n in plan]
    return Batch(
        token_ids=torch.cat([torch.tensor(s.token_ids)[at] for s, at in spans]),
        positions=torch.cat([at for _, at in spans]),
        slots=torch.cat([slots_of(s.block_table, at, block_size) for s, at in spans]),
        query_starts=torch.tensor([0, *accumulate(n for _, n in plan)]),
        context_lens=torch.tensor([s.num_computed + n for s, n in plan]),
        block_tables=pad_sequence([torch.tensor(s.block_table) for s, _ in plan], True),
    )
""",
    ("[s.num_computed + n for", "[len(s.token_ids) for", "not with all that are known"),
    ("[s.num_computed + n for", "[n for", "already stored"),
    ("*accumulate(", "*(", "running total"),
    ("[at for _, at", "[at - at[0] for _, at", "start of the sequence"),
)
answer(
    "triton_walk",
    """
@triton.jit
def weigh(weights, v):
    return tl.sum(weights[:, None] * v, axis=0)


@triton.jit
def triton_walk(
    query, keys, values, block_table, position, kv_head,
    BLOCK_SIZE: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr,
):
    m, d, acc = float("-inf"), 0.0, query * 0
    start = 0
    while start < position + 1:
        at = start + tl.arange(0, BLOCK_SIZE)
        ok = at <= position
        block = tl.load(block_table + start // BLOCK_SIZE)
        row = (block * BLOCK_SIZE + at % BLOCK_SIZE) * KV_HEADS * HEAD_SIZE + kv_head * HEAD_SIZE
        where = row[:, None] + tl.arange(0, HEAD_SIZE)[None, :]
        s = tl.sum(tl.load(keys + where) * query[None, :], axis=1)
        s = tl.where(ok, s, float("-inf"))
        top = tl.maximum(tl.max(s, axis=0), m)
        p = tl.exp(s - top)
        acc = acc * tl.exp(m - top) + weigh(p, tl.load(values + where, ok[:, None], 0.0))
        d = d * tl.exp(m - top) + tl.sum(p, axis=0)
        m = top
        start += BLOCK_SIZE
    return acc / d
""",
    (", ok[:, None], 0.0", "", "Mask the load"),
    ("tl.load(block_table + start // BLOCK_SIZE)", "start // BLOCK_SIZE", "in the table"),
    ("start < position + 1", "start < position", "Walk every block"),
    ("ok[:, None]", "ok", "must be a column"),
    ("start += BLOCK_SIZE", "pass", "never ends"),
    ("tl.exp(s - top)", "tl.exponent(s)", "AttributeError at `p = tl.exponent(s)`"),
)
answer(
    "admit",
    """
def admit(running, waiting, memory, budget):
    for first in list(waiting):
        if sum(map(pending, running)) >= budget or not memory.grow(first):
            break
        waiting.remove(first)
        running.append(first)
    return running
""",
    ("break", "continue", "Nobody may pass"),
    (">= budget", "+ pending(first) > budget", "*any* budget"),
    ("if sum", "if not memory.grow(first) or sum", "before `memory.grow`"),
    ("not memory.grow(first)", "not memory.pool.num_free", "may rely only on"),
)
answer(
    "chunk",
    """
def chunk(running, budget):
    if not running or budget <= 0:
        return []
    count = min(budget, pending(running[0]))
    return [(running[0], count), *chunk(running[1:], budget - count)]
""",
    ("budget - count", "budget", "whole pass"),
    (" or budget <= 0", "", "left out"),
    ("pending(running[0])", "len(running[0].token_ids)", "Only the pending"),
)
answer(
    "grow_or_preempt",
    """
def grow_or_preempt(running, waiting, memory):
    for sequence in running[:]:
        while sequence in running and not memory.grow(sequence):
            waiting.insert(0, running[-1])
            memory.free(running[-1])
            del running[-1]
""",
    ("insert(0, ", "append(", "*front*"),
    ("while sequence", "if sequence", "try `grow` again"),
    ("sequence in running and not", "not", "no longer running"),
    ("memory.free(running[-1])", "pass", "memory.free"),
    ("running[-1]", "running[running.index(sequence)]", "even if another"),
    (
        "sequence in running and not",
        "running and not",
        "no longer running",
    ),
)
answer(
    "CountingPool",
    """
class CountingPool(BlockPool):
    def __init__(self, num_blocks):
        super().__init__(num_blocks)
        self.holders = []

    def count(self, block):
        return self.holders.count(block)

    def allocate(self):
        self.holders.append(super().allocate())
        return self.holders[-1]

    def share(self, block):
        self.holders.append(block)

    def free(self, block):
        self.holders.remove(block)
        if block not in self.holders:
            super().free(block)
""",
    ("if block not in self.holders", "if True", "After `free("),
    ("super().free(block)", "pass", "`num_free` is"),
    ("self.holders.append(block)", "pass", "After `share("),
)
answer(
    "copy_on_write",
    """
def copy_on_write(sequence, pool, cache):
    table, n = sequence.block_table, sequence.num_computed % cache.block_size
    at = sequence.num_computed // cache.block_size
    if n and pool.count(table[at]) > 1:
        try:
            new = pool.allocate()
        except MemoryError:
            return False
        for tensor in (cache.keys, cache.values):
            tensor[:, new, :n] = tensor[:, table[at], :n]
        pool.free(table[at])
        table[at] = new
    return True
""",
    ("(cache.keys, cache.values)", "[cache.keys]", "values as well"),
    ("pool.free(table[at])", "pass", "Give up the hold"),
    (" > 1", " > 0", "only holder"),
    ("tensor[:, new, :n] = tensor[:, table[at], :n]", "tensor[new] = tensor[table[at]]", "layer"),
    ("table[at]", "table[-1]", "last block"),
)
answer(
    "look_up_prefix",
    """
from itertools import takewhile


def look_up_prefix(sequence, block_of, pool, block_size):
    ids = sequence.token_ids
    keys = [tuple(ids[: (i + 1) * block_size]) for i in range((len(ids) - 1) // block_size)]
    sequence.block_table = [block_of[key] for key in takewhile(block_of.__contains__, keys)]
    sequence.num_computed = block_size * len(sequence.block_table)
    for block in sequence.block_table:
        pool.share(block)
""",
    ("(len(ids) - 1)", "len(ids)", "last token"),
    ("ids[: (", "ids[i * block_size : (", "whole prefix"),
    ("pool.share(block)", "pass", "pool.share"),
    ("block_of.__contains__", "block_of.get", "Block 0"),
    ("= block_size * len", "= len", "tokens, not blocks"),
)
answer(
    "ReservingPolicy",
    """
class ReservingPolicy:
    def __init__(self, guess, context, slots):
        self.guess, self.context, self.slots, self.reserved = guess, context, slots, {}

    def __call__(self, running, waiting, memory, budget):
        grow_or_preempt(running, waiting, memory)
        self.admit(running, waiting, memory, budget)
        return chunk(running, budget)

    def admit(self, running, waiting, memory, budget):
        for s in tuple(waiting):
            if s not in self.reserved:
                self.reserved[s] = min(self.context, self.guess + len(s.token_ids))
            left = self.slots - sum(n for each, n in self.reserved.items() if each in running)
            fits = len(running) == 0 or self.reserved[s] <= left
            if not (fits and sum(pending(r) for r in running) < budget and memory.grow(s)):
                break
            running.append(waiting.popleft())
""",
    ("if s not in self.reserved", "if True", "keeps it"),
    ("len(running) == 0 or ", "", "nobody is running"),
    ("min(self.context, ", "(", "more than the context"),
    ("<= left", "< left", "exactly"),
)
answer(
    "swap_out",
    """
import math


def swap_out(sequence, memory, cache, host):
    used = sequence.block_table[: math.ceil(sequence.num_computed / memory.block_size)]
    result = None
    if host.pool.num_free >= len(used):
        result = Saved(sequence.num_computed, [host.pool.allocate() for _ in used])
        host.cache.keys[:, result.host_table] = cache.keys[:, used]
        host.cache.values[:, result.host_table] = cache.values[:, used]
    memory.free(sequence)
    return result
""",
    ("math.ceil", "math.floor", "round up"),
    ("    memory.free", "        memory.free", "even if the host"),
    ("[: math.ceil(sequence.num_computed / memory.block_size)]", "[:]", "only the blocks"),
)
answer(
    "swap_in",
    """
def swap_in(sequence, saved, memory, cache, host):
    ok = memory.grow(sequence)
    if ok:
        sequence.num_computed, there = saved
        here = sequence.block_table[: len(there)]
        cache.keys[:, here] = host.cache.keys[:, there]
        cache.values[:, here] = host.cache.values[:, there]
        while there:
            host.pool.free(there.pop())
    return ok
""",
    ("sequence.num_computed, there", "_, there", "Set `num_computed`"),
    ("host.pool.free(there.pop())", "there.pop()", "host.pool.free"),
    ("cache.values[:, here] =", "_ =", "values as well"),
)
answer(
    "Admission",
    """
class Admission:
    def __init__(self, seats, queue_length):
        self.seats, self.places, self.here = seats, seats + queue_length, []

    seated = property(lambda self: self.here[: self.seats])
    queued = property(lambda self: self.here[self.seats :])

    def submit(self, request):
        if len(self.here) == self.places:
            return False
        self.here.append(request)
        return True

    def leave(self, request):
        self.here = [each for each in self.here if each != request]
""",
    ("== self.places", "> self.places", "queue is full"),
    (
        "self.here = [each for each in self.here if each != request]",
        "self.here.remove(request)",
        "no longer here",
    ),
    ("if each != request", "if each != request or each in self.queued", "still in the queue"),
)
answer(
    "choose_replica",
    """
def choose_replica(loads, cached, full_load, slack):
    for i in sorted(range(len(loads)), key=lambda i: (-cached[i], loads[i])):
        if loads[i] != full_load and loads[i] - min(loads) <= slack:
            return i
""",
    ("<= slack", "< slack", "still allowed"),
    ("loads[i] != full_load and ", "", "is full"),
    ("(-cached[i], loads[i])", "-cached[i]", "lower load wins"),
    ("(-cached[i], loads[i])", "(loads[i], -cached[i])", "count for more"),
)
answer(
    "mlp_on_rank",
    """
def mlp_on_rank(x, up, up_bias, down, down_bias, rank, ranks):
    inner = torch.addmm(up_bias.chunk(ranks)[rank], x, up.chunk(ranks)[rank].T).clamp(min=0)
    return inner @ down.chunk(ranks, 1)[rank].T + down_bias / ranks
""",
    ("down_bias / ranks", "down_bias", "not once for each rank"),
    (".clamp(min=0)", "", "`relu`"),
    ("[rank]", "[-1 - rank]", "its own share"),
)
answer(
    "pass_seconds",
    """
def pass_seconds(size, machine, chunks):
    weights = size.layer_weights + size.head_weights
    flops, bytes_read = [0, 0], [weights * size.bytes_per_weight, 0]
    for stored, new in chunks:
        flops[0] += 2 * size.head_weights + 2 * new * size.layer_weights
        flops[1] += size.flops_per_pair * sum(range(stored + 1, stored + new + 1))
        bytes_read[1] += size.kv_bytes_per_token * (stored + new)
    speeds = machine.flops_per_second, machine.bytes_per_second
    return sum(max(f / speeds[0], b / speeds[1]) for f, b in zip(flops, bytes_read))
""",
    ("2 * size.head_weights", "2 * new * size.head_weights", "once for each sequence"),
    ("stored + 1, stored + new + 1", "stored, stored + new", "sees itself"),
    ("return sum(", "return max(", "add their times"),
)
answer(
    "pack",
    """
def pack(weight, width):
    pieces = weight.split(width)
    panels = torch.zeros(len(pieces), weight.shape[1], width, dtype=weight.dtype)
    for panel, rows in zip(panels, pieces):
        panel[:, : len(rows)] = rows.T
    return panels
""",
    (", dtype=weight.dtype", "", "dtype"),
    ("return panels", "return panels.mT.contiguous().mT", "only a view"),
    ("len(pieces),", "len(weight) // width + 1,", "no rows are missing"),
)
answer(
    "packed_matvec",
    """
def packed_matvec(panels, x):
    out = np.zeros((len(panels), panels.shape[2]), dtype=np.float32)
    for p, panel in enumerate(panels):
        sums = out[p]
        for k, number in enumerate(x):
            for j in range(len(sums)):
                sums[j] += number * panel[k, j]
    return out
""",
    ("+=", "=", "*added*"),
    ("np.float32", "panels.dtype", "hold integers"),
    ("return out", "return torch.tensor(out).numpy()", "Numba cannot compile it"),
)
answer(
    "quantize",
    """
def quantize(x, group, bits):
    x = torch.stack(x.split(group, dim=1), dim=1)
    scales = x.abs().max(2).values[..., None] / ((1 << bits - 1) - 1)
    scales[scales < 1e-30] = 1e-30
    return torch.floor(x * (1 / scales) + 0.5).char(), scales
""",
    ("x.abs()", "x", "*absolute*"),
    ("torch.floor(x * (1 / scales) + 0.5)", "(x / scales)", "Round before"),
    ("    scales[scales < 1e-30] = 1e-30\n", "", "group of zeros"),
)
answer(
    "divergence",
    """
def divergence(original, rounded):
    p, q = (x - x.logsumexp(1, keepdim=True) for x in (original, rounded))
    return torch.nn.functional.kl_div(q, p, reduction="batchmean", log_target=True)
""",
    ("(q, p,", "(p, q,", "*original*"),
    ("batchmean", "mean", "*Sum* over"),
    ("batchmean", "sum", "*mean* over"),
)
answer(
    "integer_matmul",
    """
def integer_matmul(x, x_scales, weight, weight_scales):
    sums = torch.einsum("tgk,ogk->tog", x.to(torch.int32), weight.to(torch.int32))
    return (sums * x_scales[:, None, :, 0] * weight_scales[:, :, 0]).sum(2)
""",
    ("torch.int32", "torch.int8", "overflow int8"),
    (" * weight_scales[:, :, 0]", "", "weights' scales"),
    (":, 0]", ":1, 0]", "scales of its own"),
)
answer(
    "probabilities",
    """
def probabilities(logits, temperature, top_k, top_p):
    scores, tokens = torch.topk(logits / temperature, min(top_k, len(logits)))
    result, total = torch.zeros(len(logits)), 0.0
    for token, share in zip(tokens.tolist(), torch.softmax(scores, -1).tolist()):
        if total < top_p:
            result[token] = share
        total += share
    return result / result.sum()
""",
    ("logits / temperature", "logits * temperature", "*Divide*"),
    ("total < top_p", "total + share - 1e-6 < top_p", "crosses"),
    (" / result.sum()", "", "at the end"),
    ("torch.softmax(scores, -1)", "(logits / temperature).softmax(0)[tokens]", "after top-k"),
)
answer(
    "draw_token",
    """
def draw_token(p, number):
    shares, end = p.tolist(), 0.0
    point = number * sum(shares)
    for token, share in enumerate(shares):
        end += share
        if point < end:
            return token
    return len(shares)
""",
    ("point < end", "point <= end", "include its end"),
    (" * sum(shares)", "", "real length"),
    ("return token", "return torch.tensor(token)", "Python `int`"),
)
answer(
    "safe_text",
    """
def safe_text(text, stops):
    while text.endswith("\\ufffd"):
        text = text[:-1]
    for i in range(len(text)):
        if text.startswith(tuple(stops), i):
            return text[:i], True
    held = [n for stop in stops for n in range(1, len(stop)) if text.endswith(stop[:n])]
    return text[: len(text) - max(held, default=0)], False
""",
    ("while text", "if text", "several marks"),
    ("max(held", "min(held", "*longest*"),
    ("max(held, default=0)", "0", "Hold back an ending"),
)
answer(
    "token_mask",
    """
def can_follow(transitions, state, text):
    if text[0] not in transitions[state]:
        return False
    return len(text) == 1 or can_follow(transitions, transitions[state][text[0]], text[1:])


def token_mask(automaton, state, token_texts, end_token):
    transitions, accepting = automaton
    mask = torch.zeros(len(token_texts), dtype=torch.bool)
    mask[[i for i, t in enumerate(token_texts) if t and can_follow(transitions, state, t)]] = True
    mask[end_token] = state in accepting
    return mask
""",
    ("len(text) == 1", "True", "*all*"),
    ("if t and", "if not t or", "no text"),
    ("    mask[end_token] = state in accepting\n", "", "end token"),
    ("transitions[state][text[0]]", "state", "moves on"),
)
answer(
    "look_up_draft",
    """
def look_up_draft(token_ids, longest, count):
    best, draft = 1, []
    for end in range(1, len(token_ids)):
        n = 0
        while n < min(longest, end) and token_ids[end - 1 - n] == token_ids[-1 - n]:
            n += 1
        if n >= best:
            best, draft = n, token_ids[end:][:count]
    return draft
""",
    ("[:count]", "", "at most `count`"),
    ("range(1, len(token_ids))", "range(1, len(token_ids) + 1)", "matches itself"),
    ("range(1, len(token_ids))", "range(1, len(token_ids))[::-1]", "*latest*"),
    ("best, draft = 1, []", "best, draft = 2, []", "one token"),
)
answer(
    "verify",
    """
def verify(logits, token_ids, draft, choose):
    chosen = [choose(logits[i], [*token_ids, *draft[:i]]) for i in range(len(logits))]
    accepted = 0
    while accepted < len(draft) and chosen[accepted] == draft[accepted]:
        accepted += 1
    return chosen[: accepted + 1]
""",
    ("*draft[:i]", "*draft", "*before*"),
    (", *draft[:i]", "", "accepted so far"),
    ("chosen[: accepted + 1]", "chosen[: min(accepted + 1, len(draft))]", "one token more"),
    ("choose(logits[i], [*token_ids, *draft[:i]])", "int(logits[i].argmax())", "may sample"),
)
answer(
    "roll_back",
    """
def roll_back(sequence, draft_length, new_tokens, memory):
    tokens, table = sequence.token_ids, sequence.block_table
    for _ in range(draft_length):
        tokens.pop()
    tokens.extend(new_tokens)
    newest = sequence.num_computed = len(tokens) - 1
    keep = newest // memory.block_size + 1
    for block in table[keep:]:
        memory.pool.free(block)
    sequence.block_table = table[:keep]
""",
    ("memory.pool.free(block)", "pass", "back to the pool"),
    ("newest = sequence.num_computed =", "newest =", "still counts"),
    ("newest // memory", "(newest - 1) // memory", "newest token's block"),
    ("range(draft_length)", "range(0)", "Take the draft off"),
)
