"""The learner's engine beside Transformers, on the same requests and the same machine."""

import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from minipaged.learn.lab.decoder import Decoder, Job
from minipaged.learn.lab.run import Run, Step, difference

PEER = "Transformers"
COLUMNS = "", "Tokens/s", "First token, ms", "Tokens computed", "Peak KV, MB", "Same tokens"


class Score(NamedTuple):
    name: str
    tokens_per_second: float
    first_token_ms: float  # the mean
    tokens_computed: int
    peak_kv_mb: float
    same: str

    def cells(self) -> list[str]:
        name, speed, wait, computed, memory, same = self
        return [name, f"{speed:.1f}", f"{wait:,.0f}", f"{computed:,}", f"{memory:.1f}", same]


@dataclass
class Scoreboard:
    title: str
    method: str
    scores: list[Score]
    has_wrong_tokens: bool

    @classmethod
    def beside_transformers(
        cls, title: str, runs: Mapping[str, Run], compared: Iterable[int] | None = None
    ) -> "Scoreboard":
        model, jobs = next((run.model, run.jobs) for run in runs.values())
        if any(run.jobs != jobs for run in runs.values()) or any(job.arrival for job in jobs):
            raise ValueError("A scoreboard's runs must have the same jobs, all sent at once.")
        padded_generate(model, [Job(jobs[0].prompt[:4], 2)])  # warm up
        peer = padded_generate(model, jobs)
        requests = list(range(len(jobs)) if compared is None else compared)
        scores, has_wrong_tokens = [_score(PEER, peer, "")], False
        for name, run in runs.items():
            others = [r for r in requests if run.outputs[r] != peer.outputs[r]]
            found = [difference(run, request) for request in others]  # each alone, with its logits
            has_wrong_tokens |= any(each and not each.is_tie for each in found)
            scores.append(_score(name, run, f"{len(requests) - len(others)} of {len(requests)}"))
        method = (
            f"{model.hf.name_or_path.rpartition('/')[2]} on {torch.get_num_threads()} thread(s). "
            f"{len(jobs)} request(s), with {sum(len(job.prompt) for job in jobs):,} tokens in and "
            f"{sum(map(len, peer.outputs)):,} out. {PEER} is `generate`, in one padded batch."
        )
        return cls(title, method, scores, has_wrong_tokens)

    def __str__(self) -> str:
        rows = [list(COLUMNS), *(score.cells() for score in self.scores)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
            for name, *cells in rows
        ]
        return "\n".join([f"Scoreboard: {self.title}", self.method, "", *lines])

    def as_markdown(self) -> str:
        rule = ["---", *["--:"] * (len(COLUMNS) - 1)]
        rows = [list(COLUMNS), rule, *(score.cells() for score in self.scores)]
        table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
        return f"### {self.title}\n\n{self.method}\n\n{table}"


def _score(name: str, run: Run, same: str) -> Score:
    first_token = statistics.mean(run.token_times(r)[0] for r in range(len(run.jobs)))
    computed = sum(sum(step.fed.values()) for step in run.steps)
    peak = max(map(_slots_held, run.steps)) * run.model.kv_bytes_per_token
    return Score(name, run.tokens_per_second, 1000 * first_token, computed, peak / 1e6, same)


def _slots_held(step: Step) -> int:
    """A block that several sequences share counts once."""
    if "tables" not in step.details:
        return step.allocated
    blocks = {block for _, table in step.details["tables"].values() for block in table}
    return len(blocks) * step.details["block_size"]


class _Streamer:
    """`generate` hands it the prompts, and then each pass's new column."""

    def __init__(self, run: Run) -> None:
        self.run, self.width, self.new_columns = run, 0, 0

    def put(self, token_ids: Tensor) -> None:
        if not self.new_columns:
            self.new_columns = token_ids.shape[1]
            return
        run, rows = self.run, range(len(token_ids))
        for request in run.active():
            run.outputs[request].append(int(token_ids[request]))
        if window := getattr(run.model.hf.config, "sliding_window", None):
            self.width = min(self.width, window - 1)  # all that its cache keeps between passes
        self.width += self.new_columns
        run.log(dict.fromkeys(rows, self.new_columns), allocated=len(rows) * self.width)
        self.new_columns = 1

    def end(self) -> None:
        pass


def padded_generate(model: Decoder, jobs: list[Job]) -> Run:
    """Transformers' own greedy `generate`, which stops when every answer is done."""
    width = max(len(job.prompt) for job in jobs)
    token_ids = torch.tensor([[0] * (width - len(job.prompt)) + job.prompt for job in jobs])
    mask = torch.tensor([[0] * (width - len(job.prompt)) + [1] * len(job.prompt) for job in jobs])
    run = Run(model, jobs)
    model.hf.requires_grad_(True)  # as it was loaded: frozen, its output head takes a slower path
    try:
        model.hf.generate(
            token_ids,
            attention_mask=mask,
            do_sample=False,
            repetition_penalty=1.0,
            pad_token_id=0,
            max_new_tokens=max(job.max_new_tokens for job in jobs),
            streamer=_Streamer(run),
            stopping_criteria=[
                lambda *_, **__: torch.tensor([*map(run.is_done, range(len(jobs)))])
            ],
        )
    finally:
        model.hf.requires_grad_(False)
    return run
