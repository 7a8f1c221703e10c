"""Recording a model whose layers keep different things: several tables, windows and states."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple, cast
from weakref import WeakKeyDictionary

from minipaged.memory.hybrid import HybridBlockManager
from minipaged.memory.layout import NO_BLOCK, held_blocks
from minipaged.memory.manager import BlockManager
from minipaged.memory.prefix_tree import Prefix
from minipaged.sequence import Chunk, Sequence, blocks_for
from minipaged.trace.recorder import Recorder, counted
from minipaged.trace.trace import Row, Snapshot, letter

if TYPE_CHECKING:
    from minipaged.engine.engine import Engine
    from minipaged.engine.events import Stepped
    from minipaged.engine.request import Branch


class Loss(NamedTuple):
    """What a victim had, noted just before it lost it."""

    num_held: int
    computed: list[int]  # the blocks that a swap saves
    first_move: int  # where that swap is, among the step's moves


def with_snapshots(blocks: BlockManager, candidates: Iterable[int]) -> dict[int, Prefix]:
    """Those of the blocks that hold part of a cached snapshot, each with its prefix."""
    cache = cast(HybridBlockManager, blocks).cache
    return {block: prefix for block in candidates if (prefix := cache.snapshot_with(block))}


class HybridRecorder(Recorder):
    """It counts blocks where `Recorder` names them: one token can take a dozen."""

    SHORTAGE = "more blocks than are free"
    blocks: HybridBlockManager

    def __init__(self, engine: "Engine") -> None:
        self.layout = engine.scheduler.blocks.layout
        super().__init__(engine)
        self.trace.windows = list(self.layout.windows)
        self.trace.state_blocks = self.layout.state_blocks
        self.losses: dict[Sequence, Loss] = {}  # since the last frame
        # Each with its request and position. Weak, or recording would keep prefixes in the tree.
        self.prefixes = WeakKeyDictionary[Prefix, tuple[int, int]]()
        # A snapshot from before the recording is no news when a request first meets it.
        older = with_snapshots(self.blocks, range(self.blocks.pool.num_touched))
        self.older = {prefix.prefix_id: prefix.snapshot for prefix in older.values()}

    def on_preemption(self, victim: Sequence, needed_by: Sequence | None) -> None:
        super().on_preemption(victim, needed_by)
        computed = self.layout.computed_blocks(victim)
        self.losses[victim] = Loss(len(held_blocks(victim)), computed, len(self.blocks.moves))

    def on_step(self, event: "Stepped") -> None:
        super().on_step(event)
        self.losses = {}

    # Rows and frames

    def _row(self, choice: "Branch", chunk: Chunk | None, was_running: bool) -> Row:
        row, sequence = super()._row(choice, chunk, was_running), choice.sequence
        row.other_tables = [list(table) for table in sequence.other_tables]
        row.states = {at: list(state) for at, state in sequence.states.items() if state}
        saved = iter(row.host_table)  # in the order of `Layout.computed_blocks`
        for window in self.layout.windows if row.host_table else ():
            first = self.layout.first_needed(window, row.host_stored)
            logicals = range(blocks_for(row.host_stored, self.layout.block_size))
            row.host_tables.append([NO_BLOCK if n < first else next(saved) for n in logicals])
        if chunk:
            # Listeners run after commit, so only the last frame can say which blocks these were.
            is_known = was_running and sequence not in self.losses
            tables = _tables(self.previous[row.request]) if is_known else []
            whole = chunk.start // self.layout.block_size if is_known else 0
            row.given_back = [
                (group, logical, tables[group][logical] if logical < whole else NO_BLOCK)
                for group, logical in self._outgrown(chunk)
            ]
        return row

    def _outgrown(self, chunk: Chunk) -> list[tuple[int, int]]:
        """The (group, logical block) pairs that this chunk's commit gave back."""
        first, count = self.layout.first_needed, chunk.sequence.num_computed
        return [
            (group, logical)
            for group, window in enumerate(self.layout.windows)
            for logical in range(first(window, chunk.start), first(window, count))
        ]

    def _add_frame(
        self, sentences: list[str], rows: list[Row], moves: list[tuple[str, int, int]]
    ) -> None:
        for sequence in self.engine.scheduler.running:
            self.touched.update(held_blocks(sequence))
            number = self.numbers[self.engine.branches[sequence]]
            for depth, prefix in enumerate(self.blocks.progress[sequence].prefixes, start=1):
                self.prefixes.setdefault(prefix, (number, depth * self.layout.block_size))
        snapshots, news = [], []
        shown = self.trace.frames[-1].snapshots if self.trace.frames else []
        for prefix, (number, position) in self.prefixes.items():
            # A step can fill a block and leave it to the cache, so that no row ever has it.
            self.touched.update(prefix.blocks.values(), prefix.snapshot)
            if prefix.snapshot:
                snapshots.append(snapshot := Snapshot(number, position, list(prefix.snapshot)))
                is_older = self.older.get(prefix.prefix_id) is prefix.snapshot
                news += [] if is_older or snapshot in shown else [snapshot]
        changes = {"gains": news, "drops": [each for each in shown if each not in snapshots]}
        if told := [_describe_snapshots(verb, each) for verb, each in changes.items() if each]:
            sentences = [*sentences, f"The prefix cache {', and '.join(told)}"]
        super()._add_frame(sentences, rows, moves)
        self.trace.frames[-1].snapshots = snapshots

    # Sentences

    def _count_loss(
        self, before: Row, row: Row, victim: Sequence, event: "Stepped"
    ) -> tuple[int, int]:
        return self.losses[victim].num_held, len(row.host_table or self._saved_to(victim, event))

    def _saved_to(self, sequence: Sequence, event: "Stepped") -> list[int]:
        """Its host table, though it may be back already."""
        if loss := self.losses.get(sequence):
            moves = event.moves[loss.first_move :][: len(loss.computed)]
            is_swap = [move.source for move in moves if move.kind == "swap out"] == loss.computed
            return [move.target for move in moves] if is_swap else []
        before = self.previous.get(self.numbers[event.choices[sequence]])
        return before.host_table if before else []

    def _describe_sources(self, chunk: Chunk, event: "Stepped") -> tuple[str, int]:
        # By source: the state that came back, and perhaps a window's blocks, are gone again.
        saved = set(self._saved_to(chunk.sequence, event))
        swapped_in = saved & {move.source for move in event.moves if move.kind == "swap in"}
        if swapped_in:
            found = len(saved - swapped_in)
            return f"{found} of its blocks" if found else "", len(swapped_in)
        snapshot = ", up to a snapshot," if self.layout.state_blocks else ""
        return counted(chunk.start, "token") + snapshot if chunk.start else "", 0

    def _describe_growth(
        self, before: Row, row: Row, chunk: Chunk, was_short_of_room: bool, event: "Stepped"
    ) -> list[str]:
        name, last = letter(row.request), chunk.start // self.layout.block_size
        count = len(self.layout.windows)
        if count == 1 and row.table[last] != NO_BLOCK:  # so it can be named
            was_for_a_copy = was_short_of_room and not self.layout.state_blocks
            return super()._describe_growth(before, row, chunk, was_for_a_copy, event)
        copies = {move.target for move in event.moves if move.kind == "copy"}
        if any(table[last] in copies for table in _tables(row)):  # a fork shares all, or none
            return [f"{name} must write to {count} shared blocks, so it gets a copy of each"]
        if new := sum(len(table) <= last for table in _tables(before)):
            each = ", one for each table" if new == count > 1 else ""
            return [f"{name} grows into {counted(new, 'block')}{each}"]
        return []

    def _describe_returns(self, row: Row, chunk: Chunk) -> Iterator[str]:
        name, size, count = letter(row.request), self.layout.block_size, len(self.layout.windows)
        if row.draft and (taken := count * (len(row.table) - chunk.start // size - 1)):
            spare = count * max(0, len(row.table) - blocks_for(row.known, size))
            which = f"{spare} of them" if spare < taken else "them" if taken > 1 else "it"
            fate = f", and will give {which} back" if spare else ""
            yield f"{name} takes {counted(taken, 'block')} for the draft's K/V{fate}"
        if row.draft and self.layout.state_blocks:
            yield (
                f"A state cannot be rolled back, so {name} writes {len(chunk)} of them, one after "
                f"each token that it computes, and goes on from the one after {row.stored} tokens"
            )
        if row.given_back:
            groups = {group for group, _, _ in row.given_back}
            moves = "windows move" if len(groups) > 1 else "window moves"
            yield f"{name}'s {moves} on, so it gives back {counted(len(row.given_back), 'block')}"

    def _why_not_admitted(self, head: Sequence, event: "Stepped") -> str:
        """As things stood at the schedule. The commit has freed blocks since."""
        size, pool = self.layout.block_size, self.blocks.pool
        freed = sum(self.layout.state_blocks + len(self._outgrown(c)) for c in event.chunks)
        shared = sum(pool.reference_count(h.block) > 0 for h in self.blocks.find_prefix(head)[0])
        if self.layout.blocks_needed(len(head)) - shared > pool.num_free - freed:
            return "for free blocks"
        for chunk in event.chunks if self.blocks.enable_prefix_caching else ():
            other, end = chunk.sequence, (chunk.start // size + 1) * size
            could_hit = end <= min(head.first_wanted_logits(), chunk.end - len(chunk.draft_ids))
            is_alike = head.token_ids[:end] == other.token_ids[:end]
            if could_hit and is_alike and head.cache_salt == other.cache_salt:
                return "for its prefix to reach the cache"
        return "its turn"


def _tables(row: Row) -> list[list[int]]:
    return [row.table, *row.other_tables]


def _describe_snapshots(verb: str, snapshots: list[Snapshot]) -> str:
    *others, last = (f"{letter(each.request)} after {each.position}" for each in snapshots)
    if others:
        return f"{verb} the snapshots of {', '.join(others)} and {last} tokens"
    return f"{verb} the snapshot of {last} tokens"
