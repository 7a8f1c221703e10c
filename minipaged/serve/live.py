"""The live page, and the picture of the pool that it asks for. No token or text is in either."""

import json
from collections import OrderedDict
from importlib.resources import files
from itertools import chain, islice
from typing import Any

from minipaged.engine.engine import Engine
from minipaged.sequence import Sequence
from minipaged.trace.trace import COLOURS

MOST_SLOTS_DRAWN = 2048
MOST_VIEWERS = 32
PAGE_PREFIX = "page-"  # of the request ids that live.js makes
ASSETS = {"player.css": "trace", "draw.js": "trace", "live.css": "serve", "live.js": "serve"}


def live_page() -> str:
    page = (files("minipaged.serve") / "live.html").read_text(encoding="utf-8")
    for name, package in ASSETS.items():
        asset = (files(f"minipaged.{package}") / name).read_text(encoding="utf-8")
        page = page.replace(f"/*{name}*/", asset)
    return page.replace("/*colours*/", json.dumps(COLOURS))


class PoolView:
    """Of a large pool, it shows the blocks that were held most recently."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.blocks = engine, engine.scheduler.blocks
        count = min(
            self.blocks.pool.num_blocks, MOST_SLOTS_DRAWN // max(16, self.blocks.block_size)
        )
        self.shown = OrderedDict.fromkeys(reversed(range(count)))  # least recently held first
        self.colours: dict[int, int] = {}  # by the id of a sequence, which keeps none alive
        self.sequences_seen = 0
        self.viewers: OrderedDict[str, Sequence] = OrderedDict()  # by request id

    def remember(self, request_id: str, sequence: Sequence) -> None:
        """A page's sequence is kept after its answer, so that its cached blocks can be found."""
        if request_id.startswith(PAGE_PREFIX):
            self.viewers[request_id] = sequence
            if len(self.viewers) > MOST_VIEWERS:
                self.viewers.popitem(last=False)

    def _blocks_of(self, viewer: str) -> list[int]:
        if (sequence := self.viewers.get(viewer)) is None:
            return []
        return sequence.block_table or [hit.block for hit in self.blocks.find_prefix(sequence)[0]]

    def snapshot(self, viewer: str = "") -> dict[str, Any]:
        """Call between steps. The viewer's own blocks are the first to be shown."""
        pool, running, count = self.blocks.pool, self.engine.scheduler.running, len(self.shown)
        stats = self.engine.stats()
        own = self._blocks_of(viewer)
        held = dict.fromkeys(chain(own, *(sequence.block_table for sequence in running)))
        for block in islice(held, count):
            self.shown[block] = self.shown.pop(block, None)
        while len(self.shown) > count:
            self.shown.popitem(last=False)

        colours, self.colours = self.colours, {}
        links = []
        for sequence in running:
            self.sequences_seen += id(sequence) not in colours
            number = self.colours[id(sequence)] = colours.get(id(sequence), self.sequences_seen)
            row = {"request": number, "stored": sequence.num_computed}
            links += [
                {"row": row, "logical": logical, "physical": block}
                for logical, block in enumerate(sequence.block_table)
                if block in self.shown
            ]
        return {
            "block_size": self.blocks.block_size,
            "num_blocks": pool.num_blocks,
            "held": pool.num_used,
            "running": stats.running,
            "waiting": stats.waiting,
            "blocks": sorted(self.shown),
            "references": {block: pool.reference_count(block) for block in self.shown},
            "cached": [block for block in self.shown if block in self.blocks.cache],
            "own": [block for block in own if block in self.shown],
            "links": links,
        }
