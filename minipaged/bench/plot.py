"""Draw the results of `minipaged bench --json`: `python -m minipaged.bench.plot PNG JSON...`."""

import json
from pathlib import Path
from typing import Any

import typer
from matplotlib.figure import Figure

from minipaged.trace.trace import COLOURS


def plot(picture: Path, results: list[Path]) -> None:
    workloads: dict[str, Any] = {}
    limits: dict[str, Any] = {}
    for path in results:
        report = json.loads(path.read_bytes())
        workloads |= report["workloads"]
        limits |= report["limits"]
    figure = Figure(figsize=(10, 3), dpi=100, layout="constrained")
    panels = figure.subplots(1, len(workloads), squeeze=False, sharey=True)[0]
    for axes, (name, rows) in zip(panels, workloads.items(), strict=True):
        rows = [row for row in rows if row["system"] != "top-p"]
        colours = [COLOURS[5]] + [COLOURS[7]] * (len(rows) - 1)
        speeds = [row["tokens_per_second"] for row in rows]
        bars = axes.barh([row["system"] for row in rows], speeds, color=colours)
        over_the_line = {"facecolor": "white", "edgecolor": "none", "pad": 1}
        axes.bar_label(bars, fmt="%.0f", padding=3, bbox=over_the_line)
        if name in limits:
            axes.axvline(limits[name]["tokens_per_second"], color="black", linestyle=":")
        axes.margins(x=0.15)
        axes.set_title(name, loc="left", fontweight="bold")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.supxlabel("Output tokens per second. Dotted: the limit for these weights.", size=10)
    figure.savefig(picture)


if __name__ == "__main__":
    typer.run(plot)
