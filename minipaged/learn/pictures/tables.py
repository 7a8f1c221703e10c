"""Block tables, from a lesson's run or from a trace of the engine."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from minipaged.learn.pictures.mapping import draw_mapping
from minipaged.text.token_texts import token_labels
from minipaged.trace.trace import Frame, Row, Trace

if TYPE_CHECKING:
    from minipaged.learn.lab.run import Run

SMALL_POOL = 20  # of a larger pool, a still leaves free blocks out


def block_tables(run: "Run", step: int) -> Any:
    """Logical blocks, their arrows and the pool, after one step of a lesson's paged run."""
    details, generated = run.steps[step].details, run.steps[step].generated
    rows, labels = [], {}
    for request, (stored, table) in details["tables"].items():
        token_ids = run.jobs[request].prompt + run.outputs[request][: generated[request]]
        labels[request] = token_labels(run.model.tokenizer, token_ids)
        if table:
            rows.append(Row(request, "running", len(token_ids), stored, 0, table))
    highest = max((block for row in rows for block in row.table), default=0)
    num_blocks = max(highest + 1, details.get("num_blocks", 0))
    title = f"Block tables after forward pass {step % len(run.steps) + 1}"
    frame = Frame(title, rows, references={}, cached=[])
    return draw_mapping(title, frame, labels, details["block_size"], range(num_blocks))


def still(trace: Trace, frame: int | None = None) -> Any:
    """`trace.frames[frame]`: by default the first swap, preemption or roll-back, or the busiest."""
    if not trace.frames:
        raise ValueError("The trace has no frames.")
    if trace.windows:
        raise ValueError("A still shows one block table. With windows or states, use the player.")
    number = _most_telling(trace.frames) if frame is None else frame
    shown = trace.frames[number]
    rows = [replace(row, stored=row.stored or row.host_stored) for row in shown.rows]
    shown = replace(shown, rows=rows)
    labels = {index: request.tokens for index, request in enumerate(trace.requests)}
    title = f"Step {number % len(trace.frames) + 1}. {shown.sentence}"
    blocks = list(range(trace.num_blocks))
    if trace.num_blocks > SMALL_POOL:
        held = sorted({*shown.references, *(block for row in shown.rows for block in row.table)})
        highest = max(held, default=0)
        blocks = blocks[: highest + 2] if highest < len(held) + SMALL_POOL else held
    hidden = trace.num_blocks - len(blocks)
    return draw_mapping(title, shown, labels, trace.block_size, blocks, hidden)


def _most_telling(frames: list[Frame]) -> int:
    swaps = (n for n, each in enumerate(frames) if any(row.host_table for row in each.rows))
    losses = (n for n, each in enumerate(frames) if any(r.state == "preempted" for r in each.rows))
    busiest = max(range(len(frames)), key=lambda n: sum(frames[n].references.values()))
    mixed = (n for n, f in enumerate(frames) if any(0 < r.accepted < len(r.draft) for r in f.rows))
    return next(swaps, next(losses, next(mixed, busiest)))
