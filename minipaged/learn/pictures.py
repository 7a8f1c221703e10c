"""The course's pictures. Each returns a matplotlib figure, drawn from the data of a real run."""

import textwrap
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from minipaged.learn import style
from minipaged.learn.style import FAINT, GREY, INK, box, colour, tint
from minipaged.text.detokenizer import token_labels
from minipaged.trace.trace import Row, Trace, letter

if TYPE_CHECKING:
    from minipaged.learn.ladder import Ladder
    from minipaged.learn.run import Run

STORED = {"facecolor": GREY}
RESERVED = {"facecolor": "white", "edgecolor": GREY, "hatch": "////", "linewidth": 0}
FREE = {"facecolor": FAINT}
PADDING = {"facecolor": FAINT, "edgecolor": GREY, "hatch": "xxx", "linewidth": 0}

Slot = tuple[int, bool] | None  # (request, whether it holds a token), or free


def curves(
    title: str,
    x_label: str,
    y_label: str,
    lines: Mapping[str, Mapping[Any, float]],
    log_x: bool = False,
    top: float | None = None,
) -> Any:
    figure, (axes,) = style.figure(3.2)
    for (name, points), marker, shade in zip(lines.items(), "os^D", (INK, GREY) * 2, strict=False):
        look = {"marker": marker, "ms": 4, "color": shade, "ls": "-" if marker in "os" else "--"}
        axes.plot(list(points), list(points.values()), label=name, **look)
        if log_x:
            axes.set_xscale("log", base=2)
            axes.set_xticks(list(points), [str(x) for x in points])
    axes.set(xlabel=x_label, ylabel=y_label, ylim=(0, top))
    axes.legend(frameon=False)
    style.title(axes, title)
    return figure


def memory(panels: dict[str, list[Slot]], per_row: int = 64) -> Any:
    """Each panel is a stretch of KV memory, slot by slot."""
    rows = -(-max(map(len, panels.values())) // per_row)
    figure, all_axes = style.figure(0.5 + len(panels) * (0.45 + 8.8 * rows / per_row), len(panels))
    for axes, (title, slots) in zip(all_axes, panels.items(), strict=True):
        for index, slot in enumerate(slots):
            y, x = divmod(index, per_row)
            look: dict[str, Any] = FREE
            if slot:
                ink = colour(slot[0])
                look = {"facecolor": ink} if slot[1] else RESERVED | {"edgecolor": ink}
            box(axes, x + 0.06, y + 0.06, 0.88, 0.88, **look)
            if slot and per_row <= 48 and slot[1]:
                axes.text(x + 0.5, y + 0.55, letter(slot[0]), ha="center", va="center", size=7)
        style.canvas(axes, per_row, rows)
        style.title(axes, title)
    style.legend(
        figure, {"holds a token's K/V": STORED, "taken, but empty": RESERVED, "free": FREE}
    )
    return figure


def memory_shares(title: str, bars: dict[str, list[float]]) -> Any:
    """Each bar is four percentages: tokens, reserved for later, internal and external waste."""
    looks: dict[str, dict[str, Any]] = {
        "holds tokens": STORED,
        "reserved for later": RESERVED,
        "internal waste": PADDING,
        "external waste": FREE,
    }
    figure, (axes,) = style.figure(1.2 + 0.38 * len(bars))
    for y, shares in enumerate(bars.values()):
        for index, (share, look) in enumerate(zip(shares, looks.values(), strict=True)):
            left = sum(shares[:index])
            box(axes, left, y - 0.4, share, 0.8, **look)
            if share > 4:
                label = {"facecolor": "white", "linewidth": 0, "pad": 1.5}
                axes.text(left + share / 2, y, f"{share:.0f}", ha="center", va="center", bbox=label)
    axes.set(xlim=(0, 100), ylim=(len(bars) - 0.5, -0.5), xlabel="% of KV memory")
    axes.set_yticks(range(len(bars)), list(bars))
    style.title(axes, title)
    style.legend(figure, looks)
    return figure


def padded_batch(run: "Run") -> Any:
    """The tensor that a run of one padded batch ended with."""
    mask = run.steps[-1].details["mask"].tolist()
    width = len(mask[0])
    figure, (axes,) = style.figure(1 + 0.42 * len(mask))
    for request, row in enumerate(mask):
        prompt = run.jobs[request].prompt
        labels = token_labels(run.model.tokenizer, prompt + run.outputs[request])
        axes.text(-0.3, request + 0.5, letter(request), ha="right", va="center", weight="bold")
        for x, is_real in enumerate(row):
            index = sum(row[:x])
            look = {"facecolor": tint(request, 0.7 if index < len(prompt) else 0.3)}
            box(axes, x + 0.03, request + 0.05, 0.94, 0.9, **(look if is_real else PADDING))
            if is_real:
                style.token(axes, x + 0.5, request + 0.5, labels[index], width + 1)
    style.canvas(axes, width, len(mask), left=-1)
    cells = width * len(mask)
    style.title(axes, f"{cells - sum(map(sum, mask))} of {cells} cells are PAD")
    style.legend(figure, {"prompt": STORED, "answer": {"facecolor": "#ccc"}, "PAD": PADDING})
    return figure


def timelines(runs: dict[str, "Run"]) -> Any:
    """One row a request, one column a forward pass."""
    requests = max(len(run.jobs) for run in runs.values())
    figure, all_axes = style.figure(
        0.9 + len(runs) * (0.45 + 0.27 * requests), len(runs), sharex=True
    )
    longest = max(len(run.steps) for run in runs.values())
    for axes, (title, run) in zip(all_axes, runs.items(), strict=True):
        for request, job in enumerate(run.jobs):
            ticks = [tick for tick, step in enumerate(run.steps) if step.fed.get(request)]
            axes.plot([job.arrival, ticks[-1]], [request] * 2, ":", color=INK, lw=1, zorder=0)
            axes.plot(job.arrival, request, ">", color=INK, ms=5, clip_on=False)
            for tick, step in enumerate(run.steps):
                if request in step.fed:
                    count = step.fed[request]
                    look = {"facecolor": tint(request, 0.9 if count == 1 else 0.5)}
                    box(axes, tick + 0.04, request - 0.4, 0.92, 0.8, **(look if count else PADDING))
                    if count > 1:
                        axes.text(tick + 0.55, request, count, ha="center", va="center", size=7)
        axes.set(xlim=(0, longest), ylim=(requests - 0.4, -0.6))
        axes.set_yticks(range(requests), map(letter, range(requests)))
        axes.xaxis.get_major_locator().set_params(integer=True)
        style.title(axes, title)
    all_axes[-1].set_xlabel(
        "forward pass     (▶ arrives, dots: waiting, crosses: PAD, number: tokens fed, if several)"
    )
    return figure


def block_tables(run: "Run", step: int) -> Any:
    """Logical blocks, their arrows and the pool, after one step of a lesson's paged run."""
    details, generated = run.steps[step].details, run.steps[step].generated
    rows, labels = [], {}
    for request, (stored, table) in details["tables"].items():
        token_ids = run.jobs[request].prompt + run.outputs[request][: generated[request]]
        labels[request] = token_labels(run.model.tokenizer, token_ids)
        rows.append(Row(request, "running", len(token_ids), stored, 0, table))
    title = f"After forward pass {step + 1}"
    num_blocks = max(each.allocated for each in run.steps) // details["block_size"]
    rows = [row for row in rows if row.table]
    return _tables(title, rows, labels, details["block_size"], num_blocks)


def still(trace: Trace) -> Any:
    """The busiest frame of a trace."""
    number, frame = max(enumerate(trace.frames), key=lambda f: sum(f[1].references.values()))
    labels = {index: request.tokens for index, request in enumerate(trace.requests)}
    title = textwrap.fill(f"Step {number + 1}. {frame.sentence}", 95)
    num_blocks = min(trace.num_blocks, max(frame.references, default=0) + 2)
    return _tables(title, frame.rows, labels, trace.block_size, num_blocks)


def _tables(
    title: str, rows: list[Row], labels: dict[int, list[str]], size: int, num_blocks: int
) -> Any:
    pitch, line = size + 0.4, 1.9
    width = pitch * max((-(-row.known // size) for row in rows), default=1)
    cell, pool_y = width / num_blocks, line * len(rows) + 1.5
    figure, (axes,) = style.figure(1.3 + 0.3 * (pool_y + 2))
    holders: dict[int, list[tuple[int, int]]] = {}
    for index, row in enumerate(rows):
        y, ink = index * line, colour(row.request)
        axes.text(-0.3, y + 0.5, letter(row.request), ha="right", va="center", weight="bold")
        for i in range(max(row.known, len(row.table) * size)):
            x = i // size * pitch + i % size
            known = {"facecolor": "white", "edgecolor": ink, "linestyle": "--"}
            look = {"facecolor": tint(row.request)} if i < row.stored else known
            box(axes, x + 0.04, y + 0.06, 0.92, 0.88, zorder=2, **(look if i < row.known else FREE))
            if i < row.known:
                style.token(axes, x + 0.5, y + 0.5, labels[row.request][i], width + 1)
        for logical, block in enumerate(row.table):
            x = logical * pitch
            box(axes, x, y, size, 1, facecolor="none", edgecolor=INK, zorder=3)
            axes.text(x, y + 1.1, f"{logical} → {block}", va="top", size=8)
            arrow = {"arrowstyle": "->", "color": ink, "lw": 1.3, "shrinkA": 0}
            target = (block + 0.46) * cell, pool_y
            axes.annotate("", target, (x + size / 2, y + 1), arrowprops=arrow, zorder=1)
            holders.setdefault(block, []).append((row.request, row.stored - logical * size))
    for block in range(num_blocks):
        x, slot_width, held = block * cell, 0.92 * cell / size, holders.get(block, [])
        for offset in range(size):
            request, filled = held[offset * len(held) // size] if held else (0, 0)
            shade = colour(request) if offset < filled else FAINT
            box(axes, x + offset * slot_width, pool_y, slot_width, 1, facecolor=shade)
        box(axes, x, pool_y, 0.92 * cell, 1, facecolor="none", edgecolor=INK if held else GREY)
        owners = "+".join(letter(request) for request, _ in held)
        axes.text(
            x + 0.46 * cell, pool_y + 1.15, f"{block}\n{owners}", ha="center", va="top", size=8
        )
    axes.text(-0.3, pool_y + 0.5, "pool", ha="right", va="center", size=9)
    style.canvas(axes, width, pool_y + 2.2, left=-0.06 * width)
    style.title(axes, title)
    known = {"facecolor": "white", "edgecolor": GREY, "linestyle": "--"}
    style.legend(figure, {"K/V stored": STORED, "known, not stored": known, "empty slot": FREE})
    return figure


def block_reads(reads: list[list[int]], owners: list[tuple[int, int]], num_blocks: int) -> Any:
    """For each program, the blocks it read, in order. `owners` is its (request, position)."""
    figure, (axes,) = style.figure(1.2 + 0.27 * len(reads))
    for y, (blocks, (request, _)) in enumerate(zip(reads, owners, strict=True)):
        for block in range(num_blocks):
            box(axes, block - 0.5, y - 0.5, facecolor=tint(request) if block in blocks else FAINT)
        for order, block in enumerate(blocks, start=1):
            axes.text(block, y, order, ha="center", va="center", size=9)
    names = [f"{letter(request)}, position {position}" for request, position in owners]
    axes.set(xlim=(-0.5, num_blocks - 0.5), ylim=(len(reads) - 0.5, -0.5), xlabel="physical block")
    axes.set_xticks(range(num_blocks))
    axes.set_yticks(range(len(reads)), names)
    style.title(axes, "The blocks that each program reads, numbered in reading order")
    return figure


def ladder(rungs: "Ladder") -> Any:
    figure, (speed, share) = style.figure(3.2, columns=2, sharey=True)
    names = [rung.stage.strip() for rung in rungs]
    bars = speed.barh(names, [rung.tokens_per_second for rung in rungs], color=GREY)
    speed.bar_label(bars, fmt="%.0f", padding=3)
    shares = [rung.useful_share for rung in rungs]
    bars = share.barh(names, [100 * (each or 0) for each in shares], color=GREY)
    share.bar_label(bars, ["no cache" if s is None else f"{s:.0%}" for s in shares], padding=3)
    speed.invert_yaxis()
    speed.margins(x=0.12)
    share.set_xlim(0, 108)
    style.title(speed, "Tokens per second")
    style.title(share, "KV memory holding tokens, %")
    return figure
