"""Listening to the engine, and saying in words what each step did."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from minipaged.trace.trace import Frame, Row, Trace, TracedRequest, letter

if TYPE_CHECKING:
    from minipaged.api.llm import LLM
    from minipaged.engine.engine import Engine
    from minipaged.engine.events import Stepped
    from minipaged.engine.request import Branch
    from minipaged.sequence import Chunk


@contextmanager
def record(llm: "LLM") -> Iterator[Trace]:
    """Record every step that runs inside the block. The trace is complete after it."""
    recorder = Recorder(llm.engine)
    llm.engine.listeners.append(recorder.on_step)
    try:
        yield recorder.trace
    finally:
        llm.engine.listeners.remove(recorder.on_step)
        recorder.finish()


class Recorder:
    def __init__(self, engine: "Engine") -> None:
        self.engine = engine
        self.blocks = engine.scheduler.blocks
        self.trace = Trace(self.blocks.block_size, self.blocks.pool.num_blocks)
        self.numbers: dict[Branch, int] = {}
        self.previous: dict[int, Row] = {}
        self.touched: set[int] = set()

    def on_step(self, event: "Stepped") -> None:
        scheduler = self.engine.scheduler
        for choice in event.choices.values():
            self.numbers.setdefault(choice, len(self.numbers))
        chunks = {chunk.sequence: chunk for chunk in event.chunks}
        rows, decoding = [], []
        clauses: list[str] = []
        for sequence in [*scheduler.running, *scheduler.waiting]:
            choice, chunk = event.choices[sequence], chunks.get(sequence)
            before = self.previous.pop(self.numbers[choice], None)
            was_running = before is not None and bool(before.table)
            row, name = self._row(choice, chunk, was_running), self._name(choice)
            rows.append(row)
            if was_running and not row.table:
                fate = "is swapped out to host memory" if row.host_table else "gives up its blocks"
                clauses.insert(0, f"the pool is full, so {name} {fate}")
            elif before and chunk and was_running and chunk.start >= choice.prompt_length:
                if len(chunk) == 1:
                    decoding.append(name)
                    clauses += _describe_new_block(name, before, row, event)
                else:
                    clauses.append(_describe_prompt(name, choice, chunk, was_running, False))
            elif chunk:
                was_swapped = bool(before and before.host_table)
                clauses.append(_describe_prompt(name, choice, chunk, was_running, was_swapped))
            if children := event.forks.get(choice):
                names = ", ".join(map(self._name, children))
                clauses.append(f"{name} forks, and shares its blocks with {names}")
            if choice.finish_reason:
                clauses.append(f"{name} finishes ({choice.finish_reason}) and will free its blocks")

        if decoding:
            verb = "each compute" if len(decoding) > 1 else "computes"
            clauses.insert(0, f"{', '.join(decoding)} {verb} one token")
        gone = [number for number, row in self.previous.items() if row.state != "finished"]
        clauses += [f"{letter(number)} was aborted" for number in gone]
        if first := next((row for row in rows if row.state == "waiting"), None):
            clauses.append(f"{letter(first.request)} waits {self._why_waiting(event, rows)}")
        self.previous = {row.request: row for row in rows}
        self._add_frame("; ".join(clauses), rows, list(event.moves))

    def _name(self, choice: "Branch") -> str:
        return letter(self.numbers[choice])

    def _row(self, choice: "Branch", chunk: "Chunk | None", was_running: bool) -> Row:
        sequence = choice.sequence
        host_table = self.blocks.host_table(sequence)
        if choice.finish_reason:
            state = "finished"
        elif sequence in self.engine.scheduler.running:
            state = "held" if sequence.is_held else "running"
        else:
            state = "swapped" if host_table else "preempted" if was_running else "waiting"
        counts = len(sequence), sequence.num_computed, len(chunk or ())
        return Row(self.numbers[choice], state, *counts, list(sequence.block_table), host_table)

    def _why_waiting(self, event: "Stepped", rows: list[Row]) -> str:
        scheduler = self.engine.scheduler
        head = next(iter(scheduler.waiting))
        hits, _ = self.blocks.find_prefix(head)
        if any(row.state in ("preempted", "swapped") for row in rows):
            return "for free blocks"
        if len(event.chunks) >= scheduler.max_num_seqs:
            return "for a seat in the batch"
        if sum(map(len, event.chunks)) >= scheduler.token_budget:
            return "because the token budget is spent"
        if self.blocks.can_admit(head, hits):
            return "for its prefix to reach the cache" if hits else "its turn"
        return "for free blocks"

    def _add_frame(self, sentence: str, rows: list[Row], moves: list[tuple[str, int, int]]) -> None:
        self.touched.update(block for row in rows for block in row.table)
        blocks = sorted(self.touched)
        references = {b: n for b in blocks if (n := self.blocks.pool.reference_count(b))}
        cached = [block for block in blocks if block in self.blocks.cache]
        sentence = sentence[:1].upper() + sentence[1:] + "."
        self.trace.frames.append(Frame(sentence, rows, references, cached, moves))

    def finish(self) -> None:
        from minipaged.text.detokenizer import token_labels

        if not self.engine.has_unfinished_requests():
            self._add_frame("every request has ended, and no block is held", [], [])
        for choice, number in self.numbers.items():
            labels = token_labels(choice.request.tokenizer, choice.sequence.token_ids)
            self.trace.requests.append(TracedRequest(letter(number), choice.prompt_length, labels))


def _describe_new_block(name: str, before: Row, row: Row, event: "Stepped") -> list[str]:
    for kind, source, target in event.moves:
        if kind == "copy" and target == row.table[-1]:
            return [f"{name} must write to shared block {source}, so it gets a copy, {target}"]
    has_grown = len(row.table) > len(before.table)
    return [f"{name} grows into block {row.table[-1]}"] if has_grown else []


def _describe_prompt(
    name: str, choice: "Branch", chunk: "Chunk", was_running: bool, was_swapped: bool
) -> str:
    is_complete = chunk.end >= choice.prompt_length and len(chunk.sequence) <= chunk.end + 1
    tokens = f"{len(chunk)} token{'s' * (len(chunk) > 1)}"
    if was_running:
        text = f"{name} computes {'the last' if is_complete else 'another'} {tokens}"
    elif was_swapped:
        text = f"{name} is swapped back in and computes {tokens}"
    else:
        is_back = choice.num_generated > is_complete
        hit = f", finds {chunk.start} tokens in the prefix cache," if chunk.start else ""
        text = f"{name} {'returns' if is_back else 'is admitted'}{hit} and computes {tokens}"
    return text if is_complete else f"{text}, all that the budget allows"
