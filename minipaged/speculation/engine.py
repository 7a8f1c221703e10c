"""Where speculation joins the step: drafts are added before execute, and verified before commit."""

from collections import ChainMap
from dataclasses import replace
from typing import Any

from minipaged.engine.engine import Engine
from minipaged.engine.executor import StepResult, execute
from minipaged.engine.interrupts import defer_interrupts
from minipaged.engine.scheduler import Scheduler
from minipaged.engine.validator import Validator
from minipaged.outputs import EngineStats
from minipaged.runner import Runner
from minipaged.sequence import Chunk, Sequence
from minipaged.speculation.draft import Draft
from minipaged.speculation.draft_model import DraftModelProposer
from minipaged.speculation.speculator import Speculator


class SpeculatingEngine(Engine):
    def __init__(
        self, validator: Validator, scheduler: Scheduler, runner: Runner, speculator: Speculator
    ) -> None:
        super().__init__(validator, scheduler, runner)
        self.speculator = speculator
        # Of this step's drafts, for listeners. A stop string can leave right guesses unused.
        self.num_right_guesses: dict[Sequence, int] = {}
        self._draft_models = [
            each for each in speculator.proposers if isinstance(each, DraftModelProposer)
        ]

    def _execute(self, chunks: list[Chunk]) -> StepResult:
        try:
            drafts = self.speculator.add_drafts(chunks, self.branches)
            # Where a sequence has a draft, that says what to draw from each of its rows.
            owners = ChainMap[Sequence, Any](drafts, self.branches) if drafts else self.branches
            result = execute(chunks, owners, self.runner, self.scheduler.max_num_seqs)
        except BaseException:
            self.speculator.roll_back()
            raise
        verified, self.num_right_guesses = {}, {}
        for owner, samples in result.samples.items():
            if isinstance(owner, Draft):
                kept = verified[self.branches[owner.sequence]] = owner.verify(samples)
                self.num_right_guesses[owner.sequence] = len(kept) - 1
            else:
                verified[owner] = samples
        return StepResult(result.prompt_logprobs, verified)

    def _commit(self, chunks: list[Chunk], result: StepResult) -> None:
        try:
            super()._commit(chunks, result)
        finally:
            self.speculator.roll_back()

    def _remove(self, sequence: Sequence) -> None:
        super()._remove(sequence)
        self.speculator.forget(sequence)

    @defer_interrupts()
    def reset_prefix_cache(self) -> None:
        super().reset_prefix_cache()
        for model in self._draft_models:
            model.blocks.reset_prefix_cache()

    def limit_prefix_cache(self, num_tokens: int) -> None:
        super().limit_prefix_cache(num_tokens)
        for model in self._draft_models:
            model.blocks.limit_prefix_cache(num_tokens)

    def stats(self) -> EngineStats:
        stats = super().stats()
        runners = [model.runner for model in self._draft_models]
        draft_bytes = sum(each.num_blocks * each.bytes_per_block for each in runners)
        return replace(
            stats,
            bytes_per_block=stats.bytes_per_block + draft_bytes // stats.num_blocks,
            draft_tokens=self.speculator.draft_tokens,
            accepted_tokens=self.speculator.accepted_tokens,
        )

    @defer_interrupts()
    def close(self) -> None:
        super().close()
        for model in self._draft_models:
            model.runner.close()
