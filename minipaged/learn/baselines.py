"""The servers that came before paging, on Transformers' own model and contiguous cache."""

import math
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from minipaged.learn.lab.decoder import Decoder, Job
from minipaged.learn.lab.run import Run


def one_at_a_time(model: Decoder, jobs: list[Job]) -> Run:
    """Memory for one whole context, and so one user."""
    return interleaved(model, jobs, model.context, WorstCase(model.context))


def static_batches(model: Decoder, jobs: list[Job], batch_size: int = 8) -> Run:
    """Those who are waiting form a padded batch, which runs until its slowest row is done."""
    run = Run(model, jobs)
    while batch := run.active()[:batch_size]:
        prompts = [jobs[request].prompt for request in batch]
        width = max(map(len, prompts))
        new_ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
        cache = _new_cache()
        while not all(map(run.is_done, batch)):
            best = _best_tokens(model, new_ids, mask, cache)
            for request, token_id in zip(batch, best.tolist(), strict=True):
                if not run.is_done(request):
                    run.outputs[request].append(token_id)
            fed = mask[:, -new_ids.shape[1] :].sum(dim=1).tolist()
            run.log(dict(zip(batch, fed, strict=True)), int(mask.sum()), mask.numel())
            going = torch.tensor([[not run.is_done(request)] for request in batch])
            new_ids, mask = best[:, None], torch.cat([mask, going], dim=1)
    return run


class AdmissionRule(Protocol):
    def reserve(self, users: list[tuple[int, int]]) -> int:
        """The slots to keep free for users with these (prompt, answer so far) token counts."""

    def observe(self, answer_length: int) -> None:
        """An answer has ended."""


@dataclass
class WorstCase:
    """Everyone may fill the context. It never overflows, and admits few."""

    context: int

    def reserve(self, users: list[tuple[int, int]]) -> int:
        return sum(self.context - prompt - answer for prompt, answer in users)

    def observe(self, answer_length: int) -> None:
        pass


@dataclass
class FixedReserve:
    """Watch memory as it grows, and stop admitting when only this many slots are left."""

    slots: int

    def reserve(self, users: list[tuple[int, int]]) -> int:
        return self.slots

    def observe(self, answer_length: int) -> None:
        pass


@dataclass
class LearnedReserve:
    """Expect an answer as long as a high percentile of recent ones. It sees counts, never text."""

    past: list[int] = field(default_factory=list)
    percent: float = 90
    first_guess: int = 256  # until an answer has been seen
    memory: int = 1000  # answers

    @property
    def guess(self) -> int:
        recent = sorted(self.past[-self.memory :]) or [self.first_guess]
        return recent[max(1, math.ceil(len(recent) * self.percent / 100)) - 1]

    def reserve(self, users: list[tuple[int, int]]) -> int:
        guess = self.guess
        return sum(max(0, guess - answer) for _, answer in users)

    def observe(self, answer_length: int) -> None:
        self.past = [*self.past, answer_length][-self.memory :]


def interleaved(model: Decoder, jobs: list[Job], slots: int, rule: AdmissionRule) -> Run:
    """Users take turns at batch size 1, while their caches grow within a budget of `slots`.

    If the rule admitted too many, the budget overflows. A real server would crash there. This one
    throws the youngest user's cache away, and logs it in the step's `details["dropped"]`.
    """
    if any(len(job.prompt) + job.max_new_tokens > slots for job in jobs):
        raise ValueError(f"A request might not fit in {slots} slots even alone.")
    run = Run(model, jobs)
    caches: dict[int, Any] = {}  # of the admitted users, oldest first

    def budgeted(requests: list[int]) -> int:
        users = [(len(jobs[r].prompt), len(run.outputs[r])) for r in requests]
        return sum(map(sum, users)) + rule.reserve(users)

    def stored() -> int:
        return sum(cache.get_seq_length() for cache in caches.values())

    while active := run.active():
        for request in (request for request in active if request not in caches):
            if caches and budgeted([*caches, request]) > slots:
                break
            caches[request] = _new_cache()
        for request in list(caches):
            if request not in caches:
                continue
            known = jobs[request].prompt + run.outputs[request]
            new_ids, dropped = known[caches[request].get_seq_length() :], []
            while request in caches and stored() + len(new_ids) > slots:
                dropped.append(caches.popitem()[0])
            fed, allocated = {}, min(slots, budgeted(list(caches)))
            if request in caches:
                mask = torch.ones(1, len(known), dtype=torch.int64)
                best = _best_tokens(model, torch.tensor([new_ids]), mask, caches[request])
                run.outputs[request].append(int(best))
                fed[request] = len(new_ids)
            run.log(fed, stored(), max(stored(), allocated), users=len(caches), dropped=dropped)
            if run.is_done(request):
                del caches[request]
                rule.observe(len(run.outputs[request]))
    return run


def _new_cache() -> Any:
    from transformers import DynamicCache

    return DynamicCache()


def _best_tokens(model: Decoder, new_ids: Tensor, mask: Tensor, cache: Any) -> Tensor:
    """new_ids [users, new tokens]; mask [users, all columns so far] -> [users]."""
    positions = (mask.cumsum(dim=1) - 1).clamp(min=0)[:, -new_ids.shape[1] :]
    inputs = {"attention_mask": mask, "position_ids": positions, model.cache_argument: cache}
    return model.hf(new_ids, **inputs, logits_to_keep=1).logits[:, -1].argmax(dim=-1)
