from support.answers.register import answer

answer(
    "window_slots",
    """
def window_slots(batch, window, block_size):
    rows, starts = [], batch.query_starts.tolist()
    for s, table in enumerate(batch.block_tables.tolist()):
        for own in batch.positions[starts[s] : starts[s + 1]].tolist():
            seen = list(range(own + 1))[-window:]
            seen += [own] * (window - len(seen))
            rows.append(slots_of(table, torch.tensor(seen), block_size))
    return torch.stack(rows)
""",
    ("slots_of(table, torch.tensor(seen), block_size)", "torch.tensor(seen)", "not positions"),
    ("slots_of(table,", "slots_of(batch.block_tables[0].tolist(),", "own sequence"),
    ("list(range(own + 1))[-window:]", "list(range(own + 1))[-window - 1 :][:window]", "itself"),
    ("seen += [own] * (window - len(seen))", "seen[:0] = [0] * (window - len(seen))", "*end*"),
)
answer(
    "release_outgrown",
    """
def release_outgrown(sequence, window, null_block, pool, block_size):
    table = []
    for logical, block in enumerate(sequence.block_table):
        newest = (logical + 1) * block_size - 1
        if block != null_block and sequence.num_computed - newest >= window:
            pool.free(block)
            pool.share(null_block)
            block = null_block
        table.append(block)
    sequence.block_table = table
""",
    (">= window", "> window", "token itself"),
    ("sequence.num_computed", "len(sequence.token_ids) - 1", "`num_computed`"),
    ("(logical + 1) * block_size - 1", "logical * block_size", "round down"),
    ("pool.share(null_block)", "pass", "`share` it"),
    ("pool.free(block)", "pass", "back to the pool"),
    ("sequence.block_table = table", "pass", "freed again"),
)
answer(
    "short_conv",
    """
def short_conv(x, weight, states, plan):
    state = torch.zeros(states.shape[1:])
    if plan.source is not None:
        state = states[plan.source]
    outputs = []
    for count, row in enumerate(x, 1):
        seen = torch.vstack([state, row])
        outputs.append((seen * weight).sum(0))
        state = seen[1:]
        if count in plan.writes:
            states[plan.writes[count]] = state
    return torch.stack(outputs)
""",
    ("plan.source is not None", "plan.source", "Slot 0"),
    ("torch.zeros(states.shape[1:])", "states[0]", "start from zeros"),
    ("state = seen[1:]", "state[:] = seen[1:]", "Leave the source"),
    ("seen * weight", "seen * weight.flip(0)", "*last* row"),
    ("count]] = state", "count]] = seen[:-1]", "includes the `n`th"),
)
answer(
    "plan_states",
    """
def plan_states(request, count, landmarks, states, pool):
    start = request.num_computed
    wanted = {count - rejected for rejected in range(len(request.draft) + 1)}
    wanted |= {p - start for p in landmarks if start < p <= start + count}
    writes = {n: pool.allocate() for n in wanted}
    for position in states.keys() - landmarks - {start}:
        pool.free(states[position])
        del states[position]
    states.update({start + n: slot for n, slot in writes.items()})
    return StatePlan(states[start] if start else None, writes)
""",
    ("len(request.draft) + 1", "1", "Any guess"),
    (" - landmarks - ", " - ", "landmarks' states"),
    ("- {start}", "- set(range(start, 99))", "not true"),
    ("- {start}", "- set(range(start + 1))", "earlier passes"),
    ("wanted |=", "_ =", "each landmark"),
    ("pool.free(states[position])", "pass", "not true"),
    ("n: pool.allocate()", "n: states[start] if start else pool.allocate()", "fresh slot"),
)
answer(
    "route",
    """
def route(logits, bias, k):
    scores = 1 / (1 + torch.exp(-logits))
    order = torch.argsort(scores + bias, dim=-1, descending=True)[:, :k]
    picked = scores[torch.arange(len(logits))[:, None], order]
    return order, picked / picked.sum(-1)[:, None]
""",
    ("picked = scores[", "picked = (scores + bias)[", "only for choosing"),
    ("argsort(scores + bias", "argsort(scores", "plus the bias"),
    ("argsort(scores + bias", "argsort(logits + bias", "not to the logits"),
    ("1 / (1 + torch.exp(-logits))", "logits.softmax(-1)", "sigmoid"),
    ("/ picked.sum", "/ scores.sum", "*chosen*"),
)
answer(
    "run_experts",
    """
def run_experts(x, chosen, weights, experts):
    outputs = torch.zeros(*chosen.shape, x.shape[1])
    copies = x[:, None].expand_as(outputs)
    for number, expert in enumerate(experts):
        mask = chosen == number
        if mask.any():
            outputs[mask] = expert(copies[mask])
    return (weights[..., None] * outputs).sum(1)
""",
    ("mask.any()", "True", "no row chose"),
    ("expert(copies[mask])", "expert(x)[mask.any(1)]", "did not choose"),
    ("expert(copies[mask])", "torch.cat([expert(r[None]) for r in copies[mask]])", "twice"),
    ("expert(copies[mask])", "torch.stack([expert(r) for r in copies[mask]])", "Call it once"),
    ("weights[..., None] * outputs", "outputs", "by its weight"),
    ("return (", "return x + (", "from zeros"),
)
answer(
    "plan_in_place",
    """
def plan_in_place(request, count, landmarks, states, pool):
    source = states.pop(request.num_computed, None)
    slot = pool.allocate() if source is None else source
    states[request.num_computed + count] = slot
    return StatePlan(source, {count: slot})
""",
    (" if source is None else source", "", "only one slot"),
    ("StatePlan(source,", "StatePlan(slot,", "last user's"),
    ("StatePlan(source,", "StatePlan(source or None,", "goes on from its state"),
    ("StatePlan(source,", "StatePlan(None,", "goes on from its state"),
)
