"""The live page, and the picture of the pool that it asks for. No token or text is in either."""

import json
from collections import OrderedDict
from importlib.resources import files
from typing import Any

from minipaged.engine.engine import Engine
from minipaged.memory.layout import held_blocks, tables_of
from minipaged.sequence import Sequence
from minipaged.trace.hybrid import with_snapshots
from minipaged.trace.trace import COLOURS

MOST_SLOTS_DRAWN = 2048
MOST_HYBRID_SLOTS_DRAWN = 5120  # a token takes a slot in each table, and a state up to 100 blocks
MOST_VIEWERS = 32
PAGE_PREFIX = "page-"  # of the request ids that live.js makes
ASSETS = {
    "trace": ("player.css", "hybrid.css", "draw.js", "hybrid.js"),
    "serve": ("live.css", "live.js"),
}


def live_page() -> str:
    page = (files("minipaged.serve") / "live.html").read_text(encoding="utf-8")
    for package, names in ASSETS.items():
        for name in names:
            asset = (files(f"minipaged.{package}") / name).read_text(encoding="utf-8")
            page = page.replace(f"/*{name}*/", asset)
    return page.replace("/*colours*/", json.dumps(COLOURS))


class PoolView:
    """The picture has a fixed number of places. A block keeps its place until another needs it."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.blocks = engine, engine.scheduler.blocks
        self.layout = self.blocks.layout
        slots = MOST_HYBRID_SLOTS_DRAWN if self.layout.is_hybrid else MOST_SLOTS_DRAWN
        count = min(self.blocks.pool.num_blocks, slots // max(16, self.blocks.block_size))
        # Block -> place, with the least recently held block first.
        self.places = OrderedDict((block, block) for block in reversed(range(count)))
        self.colours: dict[int, int] = {}  # by the id of a sequence, which keeps none alive
        self.sequences_seen = 0
        self.viewers: dict[str, Sequence] = {}  # by request id

    def remember(self, request_id: str, sequence: Sequence) -> None:
        """A page's sequence is kept after its answer, so that its cached blocks can be found."""
        if request_id.startswith(PAGE_PREFIX):
            self.viewers[request_id] = sequence
            for older in list(self.viewers)[:-MOST_VIEWERS]:
                if self.viewers[older] not in self.engine.branches:  # it has ended
                    del self.viewers[older]

    def snapshot(self, viewer: str = "") -> dict[str, Any]:
        """Call between steps."""
        self._place_held_blocks()
        pool, stats = self.blocks.pool, self.engine.stats()
        sequence = self.viewers.get(viewer, Sequence([]))
        own, reusable = held_blocks(sequence), self._reusable(sequence)
        cached = [
            block
            for block in self.places
            if block in self.blocks.cache and not pool.reference_count(block)
        ]
        picture = {
            "block_size": self.blocks.block_size,
            "num_blocks": pool.num_blocks,
            "num_held": pool.num_used,
            "num_cached": pool.num_idle,
            "running": stats.running,
            "waiting": stats.waiting,
            "blocks": sorted(self.places, key=self.places.__getitem__),
            "references": {block: pool.reference_count(block) for block in self.places},
            "cached": cached,
            "links": self._links(),
            # The viewer's: the blocks that it holds, and the cached ones that begin its next turn.
            "own": [block for block in own if block in self.places],
            "reusable": [block for block in reusable if block in self.places],
            "is_queued": sequence in self.engine.scheduler.waiting,
        }
        if not self.layout.is_hybrid:
            return picture
        return picture | {
            "windows": self.layout.windows,
            "state_blocks": self.layout.state_blocks,
            "snapshots": list(with_snapshots(self.blocks, cached)),
            # One conversation can have more blocks than the picture has places.
            "num_own": len(own),
            "num_reusable": len(reusable),
        }

    def _reusable(self, sequence: Sequence) -> list[int]:
        hits, _ = self.blocks.find_prefix(sequence)
        return [hit.block for hit in hits if not self.blocks.pool.reference_count(hit.block)]

    def _place_held_blocks(self) -> None:
        """If they do not all fit, the pages' blocks come first, and then those that have a place.

        The order is the same for every viewer, or two would take turns to move each other's.
        """
        # Of a copy, because `remember` runs on another thread.
        viewers = list(self.viewers.copy().values())
        of_pages = [block for each in sorted(viewers, key=len) for block in held_blocks(each)]
        if viewers and self.layout.is_hybrid:  # a snapshot is held for one step, and easily missed
            of_pages += self._reusable(viewers[-1])
        placed = [block for block in self.places if self.blocks.pool.reference_count(block)]
        held = [block for each in self.engine.scheduler.running for block in held_blocks(each)]
        wanted = list(dict.fromkeys(of_pages + placed + held))[: len(self.places)]
        for block in wanted:
            if block in self.places:
                self.places.move_to_end(block)
        for block in wanted:
            if block not in self.places:
                _, self.places[block] = self.places.popitem(last=False)

    def _links(self) -> list[dict[str, Any]]:
        """From sequences to their blocks, as `drawPool` in draw.js takes them."""
        colours, self.colours = self.colours, {}
        links = []
        for sequence in self.engine.scheduler.running:
            self.sequences_seen += id(sequence) not in colours
            number = self.colours[id(sequence)] = colours.get(id(sequence), self.sequences_seen)
            row = {"request": number, "stored": sequence.num_computed}
            links += [
                {"row": row, "table": group, "logical": logical, "physical": block}
                for group, table in enumerate(tables_of(sequence))
                for logical, block in enumerate(table)
                if block in self.places
            ]
            links += [  # a state's blocks are in no table
                {"row": row, "logical": 0, "physical": block}
                for state in sequence.states.values()
                for block in state
                if block in self.places
            ]
        return links
