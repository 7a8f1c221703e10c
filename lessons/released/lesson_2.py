"""What `learn.lesson(2)` gives to notebooks of the first release. Do not change it."""

import torch
from torch import Tensor
from transformers import DynamicCache

from minipaged.learn import Decoder, Job, Run

PAD = 0  # any token will do, as the mask hides it


def left_pad(prompts: list[list[int]]) -> tuple[Tensor, Tensor]:
    """Token ids and mask, both [users, longest prompt]."""
    width = max(map(len, prompts))
    token_ids = [[PAD] * (width - len(prompt)) + prompt for prompt in prompts]
    mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    return torch.tensor(token_ids), torch.tensor(mask)


def positions_of(mask: Tensor) -> Tensor:
    return (mask.cumsum(dim=1) - 1).clamp(min=0)


def decode_batch(model: Decoder, run: Run, batch: list[int], use_mask: bool) -> None:
    new_ids, mask = left_pad([run.jobs[request].prompt for request in batch])
    cache = DynamicCache()
    while not all(map(run.is_done, batch)):
        width = new_ids.shape[1]
        told = mask if use_mask else torch.ones_like(mask)
        logits = model.hf(
            new_ids,
            attention_mask=told,  # [users, all columns so far]
            position_ids=positions_of(told)[:, -width:],
            **{model.cache_argument: cache},
        ).logits
        best = logits[:, -1].argmax(dim=-1)  # [users]
        for row, request in enumerate(batch):
            if not run.is_done(request):
                run.outputs[request].append(int(best[row]))
        fed = dict(zip(batch, mask[:, -width:].sum(dim=1).tolist(), strict=True))
        run.log(fed, stored=int(mask.sum()), allocated=mask.numel(), mask=mask)

        going = torch.tensor([not run.is_done(request) for request in batch])
        new_ids = torch.where(going, best, PAD)[:, None]
        mask = torch.cat([mask, going[:, None]], dim=1)


def generate(model: Decoder, jobs: list[Job], use_mask: bool = True) -> Run:
    run = Run(model, jobs)
    while batch := run.active():  # whoever is here when the last batch ends
        decode_batch(model, run, batch, use_mask)
    return run
