"""Listening to the engine, and saying in words what each step did."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from minipaged.memory.swap import SwappingBlockManager
from minipaged.sequence import blocks_for
from minipaged.trace.preemptions import Preemption, note_preemption
from minipaged.trace.trace import Frame, Row, Trace, TracedRequest, letter

if TYPE_CHECKING:
    from minipaged.engine.engine import Engine
    from minipaged.engine.events import Stepped
    from minipaged.engine.request import Branch
    from minipaged.sequence import Chunk, Sequence


class Recorder:
    """For one block table that keeps every token. `hybrid.py` adds windows and states."""

    SHORTAGE = "a block and none is free"

    def __init__(self, engine: "Engine") -> None:
        self.engine = engine
        self.blocks = engine.scheduler.blocks
        self.trace = Trace(self.blocks.block_size, self.blocks.pool.num_blocks)
        self.numbers = {choice: number for number, choice in enumerate(engine.branches.values())}
        # Requests may be under way already, and each step is told against the one before.
        self.previous = {n: self._row(choice, None, False) for choice, n in self.numbers.items()}
        self.touched: set[int] = set()
        self.preempted: dict[Sequence, Preemption] = {}  # since the last frame

    def on_preemption(self, victim: "Sequence", needed_by: "Sequence | None") -> None:
        self.preempted[victim] = note_preemption(self.engine.scheduler, victim, needed_by)

    def on_step(self, event: "Stepped") -> None:
        scheduler = self.engine.scheduler
        for choice in event.choices.values():
            self.numbers.setdefault(choice, len(self.numbers))
        chunks = {chunk.sequence: chunk for chunk in event.chunks}
        # One from a step that failed may have been aborted since.
        preempted = {s: each for s, each in self.preempted.items() if s in event.choices}
        self.preempted = {}
        needy = {each.needed_by for each in preempted.values()}
        rows: dict[Sequence, Row] = {}
        decoding, sentences = [], []
        for sequence in [*scheduler.running, *scheduler.waiting]:
            choice, chunk = event.choices[sequence], chunks.get(sequence)
            before, name = self.previous.get(self.numbers[choice]), self._name(choice)
            was_running = before is not None and bool(before.table)
            row = rows[sequence] = self._row(choice, chunk, was_running)
            if before and chunk and was_running and sequence not in preempted:
                if chunk.start >= choice.prompt_length and len(chunk) == 1 + len(row.draft):
                    decoding += [] if row.draft else [name]
                    sentences += self._describe_growth(before, row, chunk, sequence in needy, event)
                else:
                    sentences.append(_describe_prompt(name, choice, chunk, None))
            elif chunk:
                arrival = self._describe_arrival(choice, chunk, event)
                sentences.append(_describe_prompt(name, choice, chunk, arrival))
            if chunk and row.draft:
                sentences += _describe_draft(name, row, chunk)
            if chunk:
                sentences += self._describe_returns(row, chunk)
            if children := event.forks.get(choice):
                names = ", ".join(map(self._name, children))
                sentences.append(f"{name} forks, and shares its blocks with {names}")
            if reason := choice.finish_reason:
                frees = " and will free its blocks" if row.table or row.host_table else ""
                sentences.append(f"{name} finishes ({reason}){frees}")

        if decoding:
            verb = "each compute" if len(decoding) > 1 else "computes"
            sentences.insert(0, f"{', '.join(decoding)} {verb} one token")
        sentences[:0] = self._describe_preemptions(list(preempted.values()), rows, event)
        now = {row.request: row for row in rows.values()}
        gone = [n for n, row in self.previous.items() if n not in now and row.state != "finished"]
        sentences += [f"{letter(number)} was aborted" for number in gone]
        if first := next((row for row in now.values() if row.state == "waiting"), None):
            why = self._why_waiting(event, list(now.values()))
            sentences.append(f"{letter(first.request)} waits {why}")
        # Blocks that only rejected draft tokens needed go back as the step ends.
        size = self.trace.block_size
        self.previous = {
            number: replace(row, table=row.table[: blocks_for(row.known, size)])
            if row.draft
            else row
            for number, row in now.items()
        }
        self._add_frame(sentences, list(now.values()), list(event.moves))

    def _name(self, choice: "Branch") -> str:
        return letter(self.numbers[choice])

    def _describe_preemptions(
        self, preemptions: list[Preemption], rows: dict["Sequence", Row], event: "Stepped"
    ) -> Iterator[str]:
        def name(sequence: "Sequence") -> str:
            return letter(rows[sequence].request)

        # The engine preempts for no sequence in particular only when it preempts them all.
        stuck = [each.victim for each in preemptions if each.rule and each.needed_by is None]
        short_of_room = set()
        for preemption in preemptions:
            victim, needy = preemption.victim, preemption.needed_by
            if needy is not None and needy in rows:
                before = self.previous.get(rows[needy].request)
                needs = "still needs" if needy in short_of_room else "needs"
                short_of_room.add(needy)
                if before and before.table:
                    cause = f"{name(needy)} {needs} {self.SHORTAGE}"
                else:
                    cause = f"{name(needy)} {needs} more free blocks to be admitted"
                who = f"{name(victim)} itself" if victim is needy else name(victim)
                rule = preemption.rule or "the scheduling policy chose it"
                yield f"{cause}, so {who} is preempted: {rule}"
            elif victim not in stuck:
                yield f"The scheduling policy preempts {name(victim)}"
            elif victim is stuck[0]:
                yield (
                    "No sequence can run, because held beams have the blocks that their siblings "
                    f"need, so every held beam is preempted: {', '.join(map(name, stuck))}"
                )
            yield from self._describe_loss(rows[victim], preemption, event)

    def _describe_loss(self, row: Row, preemption: Preemption, event: "Stepped") -> Iterator[str]:
        before = self.previous.get(row.request)
        if before is None or not before.table:  # a policy admitted it and preempted it at once
            return
        held, saved = self._count_loss(before, row, preemption.victim, event)
        text = f"{letter(row.request)} gives up {counted(held, 'block')}"
        if saved:
            which = f"{saved} of them" if saved < held else "them" if held > 1 else "it"
            text += f" and swaps {which} out to host memory"
        yield text
        if preemption.num_freed == 0:
            yield f"That frees nothing, because others still hold {'them' if held > 1 else 'it'}"
        elif preemption.num_freed < held:
            yield f"That frees only {preemption.num_freed}, because others still hold the rest"

    def _count_loss(
        self, before: Row, row: Row, victim: "Sequence", event: "Stepped"
    ) -> tuple[int, int]:
        """The blocks that a victim held, and those that it swapped out."""
        if _swapped_in(row.table, event):  # it is back already
            return len(before.table), blocks_for(before.stored, self.blocks.block_size)
        return len(before.table), len(row.host_table)

    def _describe_growth(
        self, before: Row, row: Row, chunk: "Chunk", was_short_of_room: bool, event: "Stepped"
    ) -> list[str]:
        """What a decode needed for its one known token."""
        name, table = letter(row.request), row.table[: chunk.start // self.trace.block_size + 1]
        for kind, source, target in event.moves:
            if kind == "copy" and target == table[-1]:
                return [f"{name} must write to shared block {source}, so it gets a copy, {target}"]
        if len(table) > len(before.table):
            return [f"{name} grows into block {table[-1]}"]
        if was_short_of_room:
            return [f"{name} no longer shares block {table[-1]}, so it needs no copy after all"]
        return []

    def _describe_returns(self, row: Row, chunk: "Chunk") -> Iterator[str]:
        """The blocks that go back as the step ends, though the sequence goes on."""
        size = self.trace.block_size
        for logical in range(chunk.start // size + 1, len(row.table)) if row.draft else ():
            fate = "" if logical * size < row.known else ", and will give it back"
            yield f"{letter(row.request)} takes block {row.table[logical]} for the draft{fate}"

    def _describe_arrival(self, choice: "Branch", chunk: "Chunk", event: "Stepped") -> list[str]:
        sampled_now = 1 if _is_complete(choice, chunk) else 0
        is_back = choice.num_generated > sampled_now
        found, swapped_in = self._describe_sources(chunk, event)
        actions = ["returns" if is_back or swapped_in else "is admitted"]
        if found:
            actions.append(f"finds {found} in the prefix cache")
        if swapped_in:
            actions.append(f"swaps {counted(swapped_in, 'block')} back in")
        return actions

    def _describe_sources(self, chunk: "Chunk", event: "Stepped") -> tuple[str, int]:
        """What an arrival found in the prefix cache, and how many blocks came from the host."""
        swapped_in = _swapped_in(chunk.sequence.block_table, event)
        found = swapped_in[0] * self.blocks.block_size if swapped_in else chunk.start
        return counted(found, "token") if found else "", len(swapped_in)

    def _row(self, choice: "Branch", chunk: "Chunk | None", was_running: bool) -> Row:
        sequence = choice.sequence
        host_table = self.blocks.host_table(sequence)
        if choice.finish_reason:
            state = "finished"
        elif sequence in self.engine.scheduler.running:
            state = "held" if sequence.is_held else "running"
        else:
            state = "swapped" if host_table else "preempted" if was_running else "waiting"
        computed = sequence.num_computed - chunk.start if chunk else 0
        counts = len(sequence), sequence.num_computed, computed
        row = Row(self.numbers[choice], state, *counts, list(sequence.block_table), host_table)
        if host_table and isinstance(self.blocks, SwappingBlockManager):
            row.host_stored = self.blocks.swapped[sequence].num_computed
        if chunk and chunk.draft_ids:
            from minipaged.speculation.draft import common_length
            from minipaged.speculation.engine import SpeculatingEngine
            from minipaged.text.token_texts import token_labels

            assert isinstance(self.engine, SpeculatingEngine)
            first, draft_ids = chunk.start + 1, list(chunk.draft_ids)
            guessed = sequence.token_ids[:first] + draft_ids
            row.draft = token_labels(choice.request.tokenizer, guessed)[first:]
            row.accepted = common_length(draft_ids, sequence.token_ids[first:])
            row.unused = self.engine.num_right_guesses[sequence] - row.accepted
        return row

    def _why_waiting(self, event: "Stepped", rows: list[Row]) -> str:
        scheduler = self.engine.scheduler
        if any(row.state in ("preempted", "swapped") for row in rows):
            return "for free blocks"
        if len(event.chunks) >= scheduler.max_num_seqs:
            return "for a seat in the batch"
        if sum(map(len, event.chunks)) >= scheduler.token_budget:
            return "because the token budget is spent"
        return self._why_not_admitted(next(iter(scheduler.waiting)), event)

    def _why_not_admitted(self, head: "Sequence", event: "Stepped") -> str:
        hits, _ = self.blocks.find_prefix(head)
        if self.blocks.can_admit(head, hits):
            return "for its prefix to reach the cache" if hits else "its turn"
        return "for free blocks"

    def _add_frame(
        self, sentences: list[str], rows: list[Row], moves: list[tuple[str, int, int]]
    ) -> None:
        self.touched.update(block for row in rows for block in row.table)
        blocks = sorted(self.touched)
        references = {b: n for b in blocks if (n := self.blocks.pool.reference_count(b))}
        cached = [block for block in blocks if block in self.blocks.cache]
        text = " ".join(f"{sentence}." for sentence in sentences)
        self.trace.frames.append(Frame(text, rows, references, cached, moves))

    def finish(self) -> None:
        from minipaged.text.token_texts import token_labels

        if not self.engine.has_unfinished_requests():
            self._add_frame(["Every request has ended, and no block is held"], [], [])
        for choice, number in self.numbers.items():
            labels = token_labels(choice.request.tokenizer, choice.sequence.token_ids)
            self.trace.requests.append(TracedRequest(letter(number), choice.prompt_length, labels))


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _swapped_in(table: list[int], event: "Stepped") -> list[int]:
    """The logical blocks that came back from host memory in this step."""
    targets = {target for kind, _, target in event.moves if kind == "swap in"}
    return [logical for logical, block in enumerate(table) if block in targets]


def _describe_draft(name: str, row: Row, chunk: "Chunk") -> Iterator[str]:
    right = row.accepted + row.unused
    rejected = len(row.draft) - right
    verdict = f"accepts {right} and rejects {rejected}"
    if not (rejected and right):
        verdict = f"{'rejects' if rejected else 'accepts'} {'all' if len(row.draft) > 1 else 'it'}"
    size, gained = counted(len(row.draft), "token"), counted(row.known - chunk.start - 1, "token")
    yield f"{name} verifies a draft of {size}, {verdict}, and gains {gained}"
    if row.unused:
        unused = counted(row.unused, "right token")
        yield f"{name}'s answer ends there, which leaves {unused} unused"


def _is_complete(choice: "Branch", chunk: "Chunk") -> bool:
    return chunk.end >= choice.prompt_length and len(chunk.sequence) <= chunk.end + 1


def _describe_prompt(name: str, choice: "Branch", chunk: "Chunk", arrival: list[str] | None) -> str:
    is_complete, tokens = _is_complete(choice, chunk), counted(len(chunk), "token")
    if arrival:
        text = f"{name} {', '.join(arrival)} and computes {tokens}"
    else:
        text = f"{name} computes {'the last' if is_complete else 'another'} {tokens}"
    return text if is_complete else f"{text}, all that the budget allows"
