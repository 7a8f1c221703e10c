"""Listening to the engine, and saying in words what each step did."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from minipaged.trace.trace import Frame, Row, Trace, TracedRequest, letter

if TYPE_CHECKING:
    from minipaged.engine import Engine
    from minipaged.events import Stepped
    from minipaged.llm import LLM
    from minipaged.request import Choice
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
        self.numbers: dict[Choice, int] = {}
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
            number = self.numbers[choice]
            name, before = letter(number), self.previous.pop(number, None)
            was_running = before is not None and before.state == "running"
            state = "running" if sequence in scheduler.running else "waiting"
            if state == "waiting" and was_running:
                state = "preempted"
                clauses.insert(0, f"the pool is full, so {name} gives up its blocks")
            elif chunk and was_running and len(chunk) == 1 and choice.num_generated > 1:
                decoding.append(name)
                if before and len(sequence.block_table) > len(before.table):
                    clauses.append(f"{name} grows into block {sequence.block_table[-1]}")
            elif chunk:
                clauses.append(_describe_prompt(name, choice, chunk, was_running))
            if choice.finish_reason:
                state = "finished"
                clauses.append(f"{name} finishes ({choice.finish_reason}) and will free its blocks")
            counts = len(sequence), sequence.num_computed, len(chunk or ())
            rows.append(Row(number, state, *counts, list(sequence.block_table)))

        if decoding:
            verb = "each compute" if len(decoding) > 1 else "computes"
            clauses.insert(0, f"{', '.join(decoding)} {verb} one token")
        gone = [number for number, row in self.previous.items() if row.state != "finished"]
        clauses += [f"{letter(number)} was aborted" for number in gone]
        if first := next((row for row in rows if row.state == "waiting"), None):
            clauses.append(f"{letter(first.request)} waits {self._why_waiting(event, rows)}")
        self.previous = {row.request: row for row in rows}
        self._add_frame("; ".join(clauses), rows)

    def _why_waiting(self, event: "Stepped", rows: list[Row]) -> str:
        scheduler = self.engine.scheduler
        head = next(iter(scheduler.waiting))
        hits, _ = self.blocks.find_prefix(head)
        if any(row.state == "preempted" for row in rows):
            return "for free blocks"
        if len(scheduler.running) >= scheduler.max_num_seqs:
            return "for a seat in the batch"
        if sum(map(len, event.chunks)) >= scheduler.token_budget:
            return "because the token budget is spent"
        if self.blocks.can_admit(head, hits):
            return "for its prefix to reach the cache" if hits else "its turn"
        return "for free blocks"

    def _add_frame(self, sentence: str, rows: list[Row]) -> None:
        self.touched.update(block for row in rows for block in row.table)
        blocks = sorted(self.touched)
        references = {b: n for b in blocks if (n := self.blocks.pool.reference_count(b))}
        cached = [block for block in blocks if block in self.blocks.cache]
        sentence = sentence[:1].upper() + sentence[1:] + "."
        self.trace.frames.append(Frame(sentence, rows, references, cached))

    def finish(self) -> None:
        from minipaged.text.detokenizer import token_labels

        if not self.engine.has_unfinished_requests():
            self._add_frame("every request has ended, and no block is held", [])
        for choice, number in self.numbers.items():
            labels = token_labels(choice.request.tokenizer, choice.sequence.token_ids)
            self.trace.requests.append(TracedRequest(letter(number), choice.prompt_length, labels))


def _describe_prompt(name: str, choice: "Choice", chunk: "Chunk", was_running: bool) -> str:
    sampled = len(chunk.sequence) == chunk.end + 1 and choice.num_generated > 0
    is_back = choice.num_generated > sampled
    tokens = f"{len(chunk)} token{'s' * (len(chunk) > 1)}"
    if was_running:
        text = f"{name} computes {'the last' if sampled else 'another'} {tokens}"
    else:
        hit = f", finds {chunk.start} tokens in the prefix cache," if chunk.start else ""
        text = f"{name} {'returns' if is_back else 'is admitted'}{hit} and computes {tokens}"
    return text if sampled else f"{text}, all that the budget allows"
