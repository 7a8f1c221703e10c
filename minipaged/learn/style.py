"""One look for every picture. Matplotlib is imported only when one is drawn."""

import functools
import logging
from typing import Any

from minipaged.trace.trace import COLOURS

INK, GREY, FAINT = "#1a1a1a", "#8a8a8a", "#ececec"
JAPANESE_FONTS = [
    "Noto Sans CJK JP",
    "Noto Sans JP",
    "Hiragino Sans",
    "Yu Gothic",
    "Meiryo",
    "IPAexGothic",
    "IPAGothic",
]


def colour(request: int) -> str:
    return COLOURS[request % len(COLOURS)]


def tint(request: int, strength: float = 0.55) -> tuple[float, ...]:
    """Light enough to write on."""
    from matplotlib.colors import to_rgb

    return tuple(1 - strength * (1 - part) for part in to_rgb(colour(request)))


def figure(height: float, rows: int = 1, columns: int = 1, **options: Any) -> tuple[Any, list[Any]]:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ValueError("Pictures need matplotlib: pip install matplotlib") from None
    result = Figure(figsize=(9, height), dpi=100, layout="constrained")
    panels = list(result.subplots(rows, columns, squeeze=False, **options).flat)
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    return result, panels


def title(axes: Any, text: str) -> None:
    axes.set_title(text, loc="left", fontsize=11, fontweight="bold")


def canvas(axes: Any, width: float, height: float, left: float = 0) -> None:
    """No axes, and y running down the page."""
    axes.set(xlim=(left - 0.1, width + 0.1), ylim=(height + 0.1, -0.1))
    axes.axis("off")


def box(axes: Any, x: float, y: float, width: float = 1, height: float = 1, **style: Any) -> None:
    from matplotlib.patches import Rectangle

    axes.add_patch(Rectangle((x, y), width, height, **{"edgecolor": "white", **style}))


def legend(result: Any, entries: dict[str, dict[str, Any]]) -> None:
    from matplotlib.patches import Patch

    handles = [Patch(label=label, **style) for label, style in entries.items()]
    result.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)


def token(axes: Any, x: float, y: float, label: str, cells_across: float) -> None:
    """A token's text in its cell. A character that no installed font has becomes its code."""
    families, drawable = _fonts()
    label = label.strip() or "␣"
    label = "".join(c if ord(c) in drawable else f"{ord(c):X}" for c in label)
    cell_points = 620 / cells_across
    size = min(9, max(5.5, cell_points / (0.62 * len(label))))
    most = max(2, int(cell_points / (0.55 * size)))
    label = label if len(label) <= most else label[: most - 1] + "…"
    axes.text(x, y, label, ha="center", va="center", size=size, family=families, parse_math=False)


@functools.cache
def _fonts() -> tuple[list[str], set[int]]:
    from matplotlib import font_manager

    logging.getLogger("matplotlib.font_manager").setLevel(logging.ERROR)
    installed = {font.name for font in font_manager.fontManager.ttflist}
    families = ["DejaVu Sans", *[name for name in JAPANESE_FONTS if name in installed][:1]]
    fonts = [font_manager.get_font(font_manager.findfont(name)) for name in families]
    return families, {code for font in fonts for code in font.get_charmap()}
