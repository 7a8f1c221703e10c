"""One look for every picture. Matplotlib is imported only when one is drawn."""

import functools
import itertools
import logging
from typing import Any

from minipaged.trace.trace import COLOURS

INK, GREY, FAINT = "#1a1a1a", "#8a8a8a", "#ececec"
SLATE, ALERT = "#4a4a68", "#b3261e"
WIDTH = 9  # of every figure, in inches

Look = dict[str, Any]  # the options of a patch, or of a line if it has a "marker"
STORED: Look = {"facecolor": GREY}
RESERVED: Look = {"facecolor": "white", "edgecolor": GREY, "hatch": "////", "linewidth": 0}
FREE: Look = {"facecolor": FAINT}
PADDING: Look = {"facecolor": FAINT, "edgecolor": GREY, "hatch": "xxx", "linewidth": 0}
SHARED: Look = {"facecolor": SLATE}
DASHED: Look = {"facecolor": "white", "edgecolor": GREY, "linestyle": "--"}
PLAIN: Look = {"facecolor": "white", "edgecolor": GREY}
BARE: Look = {"facecolor": "none", "linewidth": 0}
OUTLINE: Look = {"facecolor": "none", "edgecolor": INK}
TINTED: Look = {"tint": 0.55}  # for a legend: the colour of any request, at this strength

DEFAULT_FONT = "DejaVu Sans"
UNASSIGNED = 0x378  # a font that claims this code draws only placeholders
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


def tint(request: int, strength: float = 0.55) -> tuple[float, float, float]:
    """Light enough to write on."""
    from matplotlib.colors import to_rgb

    red, green, blue = (1 - strength * (1 - part) for part in to_rgb(colour(request)))
    return red, green, blue


def figure(height: float, rows: int = 1, columns: int = 1, **options: Any) -> tuple[Any, list[Any]]:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ValueError("Pictures need matplotlib: pip install matplotlib") from None
    result = Figure(figsize=(WIDTH, height), dpi=100, layout="constrained")
    panels = list(result.subplots(rows, columns, squeeze=False, **options).flat)
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    return result, panels


def title(axes: Any, text: str, pad: float = 6) -> None:
    axes.set_title(text, loc="left", fontsize=11, fontweight="bold", pad=pad, parse_math=False)


def canvas(axes: Any, width: float, height: float, left: float = 0) -> None:
    """No axes, and y running down the page."""
    axes.set(xlim=(left - 0.1, width + 0.1), ylim=(height + 0.1, -0.1))
    axes.axis("off")


def box(axes: Any, x: float, y: float, width: float = 1, height: float = 1, **style: Any) -> None:
    from matplotlib.patches import Rectangle

    axes.add_patch(Rectangle((x, y), width, height, **{"edgecolor": "white", **style}))


def legend(result: Any, entries: dict[str, Any]) -> int:
    """Under the figure. An entry is a look or a plotted line. Returns the number of rows."""
    from matplotlib.legend_handler import HandlerTuple
    from matplotlib.lines import Line2D
    from matplotlib.patches import Patch

    def handle(look: Any) -> Any:
        if not isinstance(look, dict):
            return look
        if "tint" in look:
            rest = {key: value for key, value in look.items() if key != "tint"}
            requests = range(1 if "edgecolor" in look else 3)
            return tuple(Patch(facecolor=tint(each, look["tint"]), **rest) for each in requests)
        return Line2D([], [], **look) if "marker" in look else Patch(**look)

    if not entries:
        return 0
    widths = sorted((text_width(label, 9) + 0.55 for label in entries), reverse=True)
    columns = max(1, sum(total < WIDTH for total in itertools.accumulate(widths)))
    rows = -(-len(entries) // columns)
    options = {"loc": "outside lower center", "frameon": False, "fontsize": 9, "columnspacing": 1.5}
    options["handler_map"] = {tuple: HandlerTuple(ndivide=None, pad=0)}
    handles = [handle(look) for look in entries.values()]
    result.legend(handles, list(entries), ncols=-(-len(entries) // rows), **options)
    return rows


@functools.lru_cache(maxsize=4096)
def text_width(text: str, size: float) -> float:
    """In inches, with a little to spare."""
    from matplotlib.font_manager import FontProperties
    from matplotlib.textpath import text_to_path

    font = FontProperties(family=_families(text), size=size)
    measure = text_to_path.get_text_width_height_descent
    return 1.05 * max(measure(line, font, False)[0] for line in text.split("\n")) / 72


def token(axes: Any, x: float, y: float, label: str, cells_across: float, **options: Any) -> None:
    """A token's text, shrunk or cut to fit its cell. A character that no font has is "U+590F"."""
    room, largest = (WIDTH - 0.4) / cells_across, options.pop("size", 9)
    pieces = [c if _font_with(c) else f"U+{ord(c):04X} " for c in label.strip() or "␣"]
    whole = "".join(pieces).strip()
    cuts = ("".join(pieces[:count]).strip() + "…" for count in range(len(pieces) - 1, 0, -1))
    for text in itertools.chain([whole], cuts):
        if text_width(text, 6) <= room:
            break
    else:
        text = text.replace("U+", "U+\n")
    size = max(5, min(largest, 6 * room / max(text_width(text, 6), 0.01)))
    if "\n" in text:
        options["linespacing"] = 0.9
    options |= {"size": size, "family": _families(text), "parse_math": False}
    axes.text(x, y, text, ha="center", va="center", **options)


def _families(text: str) -> list[str]:
    return list(dict.fromkeys([DEFAULT_FONT, *filter(None, map(_font_with, text))]))


@functools.cache
def _font_with(character: str) -> str | None:
    if not character.isprintable():
        return None
    return next((name for name, path in _fonts().items() if ord(character) in _codes(path)), None)


@functools.cache
def _fonts() -> dict[str, str]:
    """The plainest file of each installed family, the preferred families first."""
    from matplotlib.font_manager import fontManager

    logging.getLogger("matplotlib.font_manager").setLevel(logging.ERROR)
    fonts = sorted(fontManager.ttflist, key=lambda f: (f.style == "normal", f.weight == 400))
    paths = {font.name: font.fname for font in fonts}
    order = [DEFAULT_FONT, *JAPANESE_FONTS, *sorted(paths)]
    return {name: paths[name] for name in order if name in paths}


@functools.cache
def _codes(path: str) -> frozenset[int]:
    from matplotlib.ft2font import FT2Font

    try:
        font = FT2Font(path)
    except (OSError, RuntimeError):  # matplotlib's list can name a font that has been removed
        return frozenset()
    return frozenset(() if font.get_char_index(UNASSIGNED) else font.get_charmap())
