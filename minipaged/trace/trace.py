"""A recorded run, and the page that plays it."""

import html
import json
import os
from dataclasses import asdict, dataclass, field
from importlib.resources import files
from pathlib import Path

FORMAT = 1  # of the JSON inside a saved page

# Okabe and Ito's colours, which colour-blind readers can tell apart. Letters back them up.
COLOURS = ["#56B4E9", "#E69F00", "#009E73", "#CC79A7", "#F0E442", "#0072B2", "#D55E00", "#999999"]


def letter(request: int) -> str:
    """A, B, ... Z, AA, AB, ..."""
    rest, last = divmod(request, 26)
    return (letter(rest - 1) if rest else "") + chr(ord("A") + last)


@dataclass
class TracedRequest:
    name: str
    prompt_length: int
    tokens: list[str] = field(default_factory=list)  # labels, of the prompt and then the answer


@dataclass
class Row:
    """One sequence in one frame."""

    request: int
    state: str  # "waiting", "running", "preempted", "swapped", "held" or "finished"
    known: int
    stored: int
    computed: int  # in this step: the last of the stored tokens
    table: list[int]
    host_table: list[int] = field(default_factory=list)  # if it is swapped out


@dataclass
class Frame:
    sentence: str
    rows: list[Row]  # the running batch, then the queue
    references: dict[int, int]  # of the blocks that are held
    cached: list[int]  # blocks that the prefix cache can find
    moves: list[tuple[str, int, int]] = field(default_factory=list)  # (kind, source, target)


@dataclass
class Trace:
    block_size: int
    num_blocks: int
    requests: list[TracedRequest] = field(default_factory=list, repr=False)
    frames: list[Frame] = field(default_factory=list, repr=False)

    def to_html(self) -> str:
        """One self-contained page."""
        data = {"format": FORMAT, "colours": COLOURS, **asdict(self)}
        # With "<" escaped, no token can close the script element.
        payload = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
        page = _asset("player.html")
        for name in ("player.css", "draw.js", "player.js"):
            page = page.replace(f"/*{name}*/", _asset(name))
        return page.replace("/*trace*/", payload)

    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_text(self.to_html(), encoding="utf-8")

    def _repr_html_(self) -> str:
        rows = max((len(frame.rows) for frame in self.frames), default=0)
        return (
            f'<iframe sandbox="allow-scripts" title="Trace player" width="100%" style="border:0" '
            f'height="{min(900, 380 + 80 * rows)}" srcdoc="{html.escape(self.to_html())}"></iframe>'
        )


def _asset(name: str) -> str:
    return (files("minipaged.trace") / name).read_text(encoding="utf-8")
