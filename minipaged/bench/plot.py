"""Draw the results of `minipaged bench --json`: `python -m minipaged.bench.plot PNG JSON...`."""

import json
from pathlib import Path
from typing import Any

import typer
from matplotlib.figure import Figure

from minipaged.trace.trace import COLOURS

OURSELVES_AGAIN = ("top-p", "exact")


def main(picture: Path, results: list[Path]) -> None:
    """One row of panels for each number format, and one column for each workload."""
    formats: dict[str, dict[str, Any]] = {}
    for path in results:
        report = json.loads(path.read_bytes())
        name = report["options"].get("quantization") or report["options"].get("dtype", "float32")
        formats.setdefault(name, {}).update(report["workloads"])
    columns = list(dict.fromkeys(name for workloads in formats.values() for name in workloads))
    figure = Figure(figsize=(10, 0.8 + 1.3 * len(formats)), dpi=100, layout="constrained")
    grid = figure.subplots(len(formats), len(columns), squeeze=False, sharex="col", sharey="row")
    for panels, (name, workloads) in zip(grid, formats.items(), strict=True):
        for axes, column in zip(panels, columns, strict=True):
            rows = [
                row for row in workloads.get(column, []) if row["system"] not in OURSELVES_AGAIN
            ]
            systems = [row["system"] for row in rows]
            speeds = [row["tokens_per_second"] for row in rows]
            bars = axes.barh(systems, speeds, color=[COLOURS[5]] + [COLOURS[7]] * (len(rows) - 1))
            axes.bar_label(bars, fmt="%.0f", padding=3)
            axes.margins(x=0.2)
            axes.spines[["top", "right"]].set_visible(False)
        panels[0].invert_yaxis()
        panels[0].set_ylabel(name, fontweight="bold")
    for axes, column in zip(grid[0], columns, strict=True):
        axes.set_title(column, loc="left", fontweight="bold")
    figure.supxlabel("Output tokens per second", size=10)
    figure.savefig(picture)


if __name__ == "__main__":
    typer.run(main)
