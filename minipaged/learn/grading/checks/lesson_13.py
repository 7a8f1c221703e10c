"""The checks of lesson 13's parts, bug hunt and exercise."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from minipaged.learn.course.assembly import Assembly
from minipaged.learn.grading.check import Check, Draw, Mistake, exercise_check
from minipaged.learn.grading.checks.doubles import Pool, Sequence, draw_block_size
from minipaged.learn.grading.checks.tiny_model import JOBS, tiny_hybrid, tiny_model
from minipaged.learn.grading.judge import Case, Wrong
from minipaged.sequence import blocks_for


def _generate_with_a_window(assembly: Assembly) -> Any:
    five, lesson = assembly.lesson(5), assembly.lesson(13)
    engine = five.new_engine(tiny_model(assembly), five.schedule, 4, num_blocks=7, block_size=3)
    engine.memory = lesson.CopyingMemory(engine.cache)
    lesson.add_window(engine, 3)
    return five.serve(engine, JOBS[:2]).outputs


def _generate_with_states_and_experts(assembly: Assembly) -> Any:
    five, lesson = assembly.lesson(5), assembly.lesson(13)
    model = lesson.ExpertDecoder(tiny_hybrid())
    engine = five.new_engine(model, five.schedule, 4, num_blocks=8, block_size=3)
    lesson.add_states(engine)
    return five.serve(engine, JOBS).outputs


def _pass(draw: Draw) -> Case:
    block_size, plan = draw_block_size(draw), []
    free = draw.sample(range(99), 99) if draw.size > 2 else draw.sample(range(12), 12)
    for name in "ABC"[: draw.randint(1, min(3, draw.size))]:
        computed, count = draw.up_to_size(0, per_size=3), draw.up_to_size()
        table = [free.pop() for _ in range(blocks_for(computed + count, block_size))]
        plan.append((Sequence(name, [0] * (computed + count), computed, table), count))
    return {
        "the batch's plan": plan,
        "window": draw.randint(1, 2 + draw.size),
        "block_size": block_size,
    }


def _run_window_slots(window_slots: Any, lesson: Any, case: Case) -> dict[str, Any]:
    plan, window, block_size = case.values()
    batch = lesson.flatten(plan, block_size)
    return {"the result": window_slots(batch, window, block_size), "the batch afterwards": batch}


def _outgrown(draw: Draw) -> Case:
    block_size, window = draw_block_size(draw), draw.randint(1, 2 + draw.size)
    computed = draw.up_to_size(0, per_size=5)
    known = computed + draw.up_to_size()
    length = blocks_for(known, block_size)
    null_block, *table = draw.sample(range(length + 1), length + 1)
    released = draw.randint(0, max(0, computed - window + 1) // block_size)
    table[:released] = [null_block] * released
    others = [block for block in table[released:] if draw.random() < 0.04 * draw.size]
    return {
        "sequence": Sequence("A", [0] * known, computed, table),
        "window": window,
        "null_block": null_block,
        "pool": Pool.around(length + 1, [null_block, *table, *others]),
        "block_size": block_size,
    }


def _run_for_arguments(function: Any, _: Any, case: Case) -> dict[str, Any]:
    function(*case.values())  # whatever it returns is not used
    return case


def _chunk(draw: Draw) -> Case:
    count, length = draw.up_to_size(), draw.randint(2, 2 + draw.size // 2)
    hidden = draw.randint(1, min(3, draw.size))
    saved = sorted(draw.sample(range(1, count + 1), draw.randint(1, min(3, count))))
    source, *slots = draw.sample(range(len(saved) + 1), len(saved) + 1)
    if draw.size > 3 and draw.random() < 0.2:  # as in the bug hunt
        slots[-1] = source
    return {
        "x": draw.tensor(count, hidden),
        "weight": draw.tensor(length, hidden),
        "states": draw.tensor(len(saved) + 1, length - 1, hidden),
        "plan.source": draw.choice([source, source, None]),
        "plan.writes": dict(zip(saved, slots, strict=True)),
    }


def _run_short_conv(short_conv: Any, lesson: Any, case: Case) -> dict[str, Any]:
    x, weight, states, source, writes = case.values()
    return {"the result": short_conv(x, weight, states, lesson.StatePlan(source, writes)), **case}


def _before_a_pass(draw: Draw) -> Case:
    """A request as some earlier pass left it, which may have had a draft."""
    last = draw.up_to_size(per_size=2)  # the position of its prompt's last token
    landmarks = {last, last - last % draw_block_size(draw)}
    start = draw.choice([0, draw.randint(0, last), last + draw.up_to_size()])
    known = max(last, start) + 1
    count = draw.choice([known - start, draw.randint(1, known - start)])
    guesses = draw.randint(0, min(3, draw.size)) if start + count == known else 0
    held = {start, *(p for p in landmarks if p <= start), draw.randint(0, start)}
    held |= set(range(start, start + draw.randint(0, 3))) if start > last else set()
    positions = sorted(held - {0})
    slots = draw.sample(range(len(positions)), len(positions))
    return {
        "request.num_computed": start,
        "len(request.draft)": guesses,
        "count": count + guesses,
        "landmarks": landmarks,
        "states": dict(zip(positions, slots, strict=True)),
    }


def _run_plan_states(plan_states: Any, lesson: Any, case: Case) -> dict[str, Any]:
    """Slots are compared by what they are used for, since a pool may hand out any."""
    start, guesses, count, landmarks, before = case.values()
    request = lesson.Request([0] * (start + count), start, draft=[0] * guesses)
    shared = [*before.values()]  # a fork holds each too, so none of them can be handed out again
    states, pool = dict(before), Pool.around(len(before) + count + 9, shared * 2)
    plan = plan_states(request, count, landmarks, states, pool)
    if not isinstance(plan, lesson.StatePlan):
        raise Wrong("It must return a `StatePlan`.")
    slots = [*plan.writes.values()]
    if len(set(slots) - set(shared)) < len(slots):
        raise Wrong("Each write needs a fresh slot of its own. Others may share the old ones.")
    if Counter(pool.holders) != Counter([*shared, *states.values()]):
        raise Wrong("The pool's counts are not true. Free a slot just when it leaves `states`.")
    names = {slot: f"the old state at {position}" for position, slot in before.items()}
    names |= {slot: f"written after {n} of this pass's tokens" for n, slot in plan.writes.items()}
    return {
        "the plan's source": names.get(plan.source, plan.source),
        "the list of the keys of `writes`": sorted(plan.writes),
        "the list of positions in `states`": sorted(states),
        "what `states` holds": {position: names.get(slot) for position, slot in states.items()},
        "request.num_computed": request.num_computed,
        "landmarks": landmarks,
    }


def _router_logits(draw: Draw) -> Case:
    experts = draw.randint(3, 2 + draw.size)
    while True:  # until no choice is a near tie, which rounding could decide
        logits, bias = draw.tensor(draw.up_to_size(), experts), draw.tensor(experts) / 2
        if (logits.sigmoid() + bias).sort().values.diff().min() > 1e-3:
            return {"logits": logits, "bias": bias, "k": draw.randint(1, experts - 1)}


@dataclass(repr=False)
class Expert:
    number: int
    calls: list[int] = field(default_factory=list)  # the rows in each

    def __call__(self, x: Tensor) -> Tensor:
        if x.dim() != 2:
            raise Wrong("An expert takes [rows, hidden]. Call it once, with all of its rows.")
        self.calls.append(len(x))
        return x * x + self.number + 1  # not linear, so that weighting its input is wrong

    def __repr__(self) -> str:
        return f"x * x + {self.number + 1}"


def _routed_rows(draw: Draw) -> Case:
    rows, experts = draw.up_to_size(), draw.randint(2, 2 + draw.size)
    k = draw.randint(1, min(3, experts))
    shares = torch.tensor([draw.sample(range(1, 5), k) for _ in range(rows)])
    return {
        "x": draw.tensor(rows, draw.randint(1, min(3, draw.size))),
        "chosen": torch.tensor([draw.sample(range(experts), k) for _ in range(rows)]),
        "weights": shares / shares.sum(dim=1, keepdim=True),
        "experts": [Expert(number) for number in range(experts)],
    }


def _run_experts(run_experts: Any, _: Any, case: Case) -> dict[str, Any]:
    x, chosen, weights, experts = case.values()
    wanted = Counter(chosen.flatten().tolist())
    result = run_experts(x, chosen, weights, experts)
    for expert in experts:
        if expert.calls and not wanted[expert.number]:
            raise Wrong("It called an expert that no row chose.")
        if len(expert.calls) > 1:
            raise Wrong("It called an expert twice, and so read its weights twice.")
        if sum(expert.calls) > wanted[expert.number]:
            raise Wrong("It gave an expert rows that did not choose it.")
    return {"the result": result, "x": x, "chosen": chosen, "weights": weights}


def _chunks(draw: Draw) -> Case:
    """A request that was preempted computes its answer again, along with its prompt."""
    counts = draw.lengths(draw.size, per_size=2)
    return {
        "the tokens in each of a request's passes": counts,
        "the length of its prompt": draw.choice([sum(counts), draw.randint(1, sum(counts))]),
    }


def _run_in_place(planner: Any, lesson: Any, case: Case) -> dict[str, Any]:
    counts, prompt_length = case.values()
    request, pool = lesson.Request([0] * sum(counts)), Pool.around(1, [])
    request.prompt_length = prompt_length
    states: dict[int, int] = {}
    contents: dict[int | None, str] = {None: "zeros"}
    sources = []
    for count in counts:
        try:
            source, writes = planner(request, count, set(), states, pool)
        except MemoryError:
            raise Wrong("A request must take only one slot.") from None
        sources.append(contents.get(source, "an earlier user's state"))
        contents |= {slot: f"the state at {request.num_computed + n}" for n, slot in writes.items()}
        request.num_computed += count
    return {"what the passes started from": sources}


def _window_and_chunk(draw: Draw) -> Case:
    window, chunk = draw.lengths(2, per_size=6)
    return {"window": window, "chunk": chunk, "block_size": draw_block_size(draw)}


CHECKS = {
    "window_slots": Check(
        _pass,
        [
            Mistake("The window includes the token itself.", "- window + 1)", "- window)"),
            Mistake("No position is below 0.", ".clamp(min=0)", ""),
            Mistake(
                "A row that sees fewer than `window` tokens repeats its own slot.",
                "torch.minimum(oldest + torch.arange(window), own)",
                "oldest + torch.arange(window)",
            ),
            Mistake(
                "A short row is filled up at its *end*, since the kernel reads from the front.",
                "torch.minimum(oldest + torch.arange(window), own)",
                "(own - window + 1 + torch.arange(window)).clamp(min=0)",
            ),
            Mistake(
                "Each row needs the table of its own sequence, which may have several rows.",
                ".repeat_interleave(batch.query_starts.diff(), dim=0)",
                "",
            ),
            Mistake(
                "Each row needs its own sequence's table, and not the first one's.",
                ".repeat_interleave(batch.query_starts.diff(), dim=0)",
                "[[0] * len(own)]",
            ),
            Mistake(
                "Return slots, and not positions: look each block up in the table.",
                "tables.gather(1, seen // block_size)",
                "seen // block_size",
            ),
            Mistake("Return slots, and not blocks.", " * block_size + seen % block_size", ""),
        ],
        run=_run_window_slots,
        generate=_generate_with_a_window,
    ),
    "release_outgrown": Check(
        _outgrown,
        [
            Mistake(
                "The window includes the token itself, so it reaches back `window - 1` tokens.",
                "- window + 1",
                "- window",
            ),
            Mistake(
                "Go by `num_computed`. The first pending token looks back furthest.",
                "sequence.num_computed -",
                "len(sequence.token_ids) - 1 -",
            ),
            Mistake(
                "A block stays while any of its tokens is in the window, so round down.",
                "oldest // block_size",
                "-(-oldest // block_size)",
            ),
            Mistake(
                "Several blocks may be outgrown at once, as after a long prompt.",
                "range(oldest // block_size)",
                "range(oldest // block_size)[-1:]",
            ),
            Mistake(
                "An entry that names the null block holds it too: `share` it.",
                "pool.share(null_block)",
                "if sequence.block_table[logical] == null_block:\n            continue",
            ),
            Mistake(
                "A block that leaves the table must go back to the pool.",
                "pool.free(sequence.block_table[logical])",
                "sequence.block_table[logical] == null_block and pool.free(null_block)",
            ),
            Mistake(
                "Put the null block in the table, or the old block will be freed again.",
                "sequence.block_table[logical] = null_block",
                "",
            ),
        ],
        run=_run_for_arguments,
        generate=_generate_with_a_window,
        num_cases=300,
    ),
    "short_conv": Check(
        _chunk,
        [
            Mistake(
                "Slot 0 is a source too. Test `is None`.", "plan.source is None", "not plan.source"
            ),
            Mistake(
                "With no source, start from zeros, and not from what the pool holds.",
                "torch.zeros_like(weight[1:])",
                "states[0]",
            ),
            Mistake("Go on from the source's state.", "plan.source is None", "True"),
            Mistake(
                "Each write wants the state after its own number of tokens.",
                "rows[count : count + len(before)]",
                "rows[-len(before) :]",
            ),
            Mistake(
                "The state after `n` tokens includes the `n`th.",
                "rows[count : count + len(before)]",
                "rows[count - 1 : count - 1 + len(before)]",
            ),
            Mistake(
                "After fewer tokens than a state has rows, some of its rows are the source's.",
                "rows[count : count + len(before)]",
                "x[:count][-len(before) :]",
            ),
            Mistake(
                "Leave the source as it is. Others may share it.",
                "    return sum(",
                "    before[:] = rows[-len(before) :]\n    return sum(",
            ),
            Mistake(
                "The *last* row of `weight` is for the token itself.", "weight[i]", "weight[-1 - i]"
            ),
        ],
        run=_run_short_conv,
        generate=_generate_with_states_and_experts,
    ),
    "plan_states": Check(
        _before_a_pass,
        [
            Mistake("Keep the source: this pass has yet to read it.", "position != start and ", ""),
            Mistake(
                "Keep the landmarks' states, for a fork or a hit.",
                " and position not in landmarks",
                "",
            ),
            Mistake(
                "A state past `num_computed` took in a rejected guess. Free it.",
                "position != start",
                "position < start",
            ),
            Mistake(
                "Free the states of earlier passes too.", "position != start", "position > start"
            ),
            Mistake(
                "Any guess may be rejected, so save the state before each.",
                "end - len(request.draft)",
                "end",
            ),
            Mistake(
                "Save a state only where somebody may go on, and not after every token.",
                "position >= end - len(request.draft)",
                "True",
            ),
            Mistake("Save a state at each landmark in this pass.", " or position in landmarks", ""),
            Mistake(
                "The keys of `writes` count from the start of this pass.",
                "position - start]",
                "position]",
            ),
            Mistake(
                "The source is the state at `num_computed`, which need not be the newest.",
                "    for position in list(states):",
                "    if states:\n        newest = max(states)\n"
                "        states[start], states[newest] = states[newest], states[start]\n"
                "    for position in list(states):",
            ),
        ],
        run=_run_plan_states,
        generate=_generate_with_states_and_experts,
        num_cases=300,
    ),
    "route": Check(
        _router_logits,
        [
            Mistake("A score is a sigmoid, and not a softmax.", ".sigmoid()", ".softmax(dim=1)"),
            Mistake("Choose by the score plus the bias.", "(scores + bias)", "scores"),
            Mistake(
                "Add the bias to the scores, and not to the logits.",
                "(scores + bias)",
                "(logits + bias)",
            ),
            Mistake(
                "The bias is only for choosing. Leave it out of the weights.",
                "scores.gather",
                "(scores + bias).gather",
            ),
            Mistake("A row's weights must add up to 1.", " / weights.sum(dim=1, keepdim=True)", ""),
            Mistake("Divide by the sum of the *chosen* scores.", "/ weights.sum", "/ scores.sum"),
            Mistake("Each row has a sum of its own.", "dim=1, keepdim=True", ""),
        ],
        generate=_generate_with_states_and_experts,
    ),
    "run_experts": Check(
        _routed_rows,
        [
            Mistake("A row has several experts, so *add* each one's output.", "+=", "="),
            Mistake("Multiply each output by its weight.", "weights[rows, ranks, None] * ", ""),
            Mistake(
                "Weight an expert's output, and not its input.",
                "weights[rows, ranks, None] * experts[number](x[rows])",
                "experts[number](weights[rows, ranks, None] * x[rows])",
            ),
            Mistake(
                "An expert may be any of a row's choices, and each has its own weight.",
                "rows, ranks, None",
                "rows, :1",
            ),
            Mistake("Start from zeros, and not from `x`.", "torch.zeros_like(x)", "x.clone()"),
        ],
        run=_run_experts,
        generate=_generate_with_states_and_experts,
    ),
    "plan_in_place": Check(
        _chunks,
        [
            Mistake(
                "Every pass but a request's first goes on from its state.",
                "slot if start else None",
                "None",
            ),
            Mistake(
                "A slot from the pool still holds its last user's state.",
                "slot if start else None",
                "slot",
            ),
        ],
        run=_run_in_place,
    ),
    "most_window_blocks": exercise_check(
        _window_and_chunk,
        [
            Mistake(
                "The oldest token that is seen need not be the first of its block.",
                "before + ",
                "",
            ),
            Mistake(
                "The window includes the token itself.", "window - 1 + chunk", "window + chunk"
            ),
            Mistake(
                "The chunk's first token needs its whole window, and the others come after it.",
                "window - 1 + chunk",
                "window",
            ),
        ],
    ),
}
