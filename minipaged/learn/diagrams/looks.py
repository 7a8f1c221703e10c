"""The looks that the diagrams share."""

from minipaged.learn.drawing.style import INK, Look

BLUE: Look = {"facecolor": "#b3ddf5", "edgecolor": INK}
ORANGE: Look = {"facecolor": "#f5d48c", "edgecolor": INK, "linewidth": 1.6}
CACHED: Look = {"facecolor": "#d6d6d6"}
MONO = "DejaVu Sans Mono"
