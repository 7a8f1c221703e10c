"""Executing a schedule: one forward pass, and what each wanted row of logits says.

Nothing here changes a request. So a step that fails, or is interrupted, can be run again.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from minipaged.engine.interrupts import defer_interrupts
from minipaged.engine.request import Branch
from minipaged.outputs import Logprobs
from minipaged.runner import Runner
from minipaged.sampling.logprobs import BeamRow, PromptRow, best_candidates, score_prompt_tokens
from minipaged.sampling.sampler import SamplingRow, sample
from minipaged.sequence import Chunk, Sequence

# Each kind of row, and the function from (rows, their logits, back end) to a result for each.
READERS: dict[type, Callable[..., list[Any]]] = {
    SamplingRow: sample,
    PromptRow: score_prompt_tokens,
    BeamRow: best_candidates,
}
ROWS_AT_ONCE = 64  # a row of logits is as wide as the vocabulary: keep few of them alive


class StepResult(NamedTuple):
    prompt_logprobs: dict[Branch, list[Logprobs]]
    samples: dict[Branch, list[Any]]  # for a choice, one or more tokens; for a beam, candidates


@defer_interrupts(unless_repeated=True)  # a user's logits processor may never return
def execute(
    chunks: list[Chunk], branches: Mapping[Sequence, Branch], runner: Runner, max_rows: int
) -> StepResult:
    hidden = runner.run(chunks)  # [tokens, hidden]

    wanted = defaultdict(list)  # kind of row -> [(index in `hidden`, whose it is, the row)]
    first_row = 0  # of the chunk, in `hidden`
    for chunk in chunks:
        branch = branches[chunk.sequence]
        for position in chunk.logits_positions():
            index = first_row + position - chunk.start
            row = branch.row_at(position)
            wanted[type(row)].append((index, branch, row))
            if type(row) is SamplingRow:  # the end of one prompt gives n first tokens
                for sibling in branch.request.unforked:
                    wanted[SamplingRow].append((index, sibling, sibling.row_at(position)))
        first_row += len(chunk)

    result = StepResult({}, {})
    for kind, entries in wanted.items():
        found = result.prompt_logprobs if kind is PromptRow else result.samples
        at_once = ROWS_AT_ONCE if kind is PromptRow else max(max_rows, ROWS_AT_ONCE)
        for first in range(0, len(entries), at_once):
            indices, owners, rows = zip(*entries[first : first + at_once], strict=True)
            logits = runner.logits(hidden, list(indices))
            values = READERS[kind](rows, logits, runner.backend)
            for branch, value in zip(owners, values, strict=True):
                found.setdefault(branch, []).append(value)
    return result
