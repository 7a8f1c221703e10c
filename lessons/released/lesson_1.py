"""What `learn.lesson(1)` gives to notebooks of the first release. Do not change it."""

import torch
from torch import Tensor

from minipaged.learn import Decoder, Job, Layer, Run


def generate_without_cache(model: Decoder, jobs: list[Job]) -> Run:
    run = Run(model, jobs)
    while active := run.active():
        request = active[0]  # one user at a time
        token_ids = jobs[request].prompt + run.outputs[request]
        logits = model.hf(torch.tensor([token_ids]), use_cache=False).logits  # [1, tokens, vocab]
        run.outputs[request].append(int(logits[0, -1].argmax()))
        run.log(fed={request: len(token_ids)})
    return run


from transformers import DynamicCache


def generate_with_hf_cache(model: Decoder, jobs: list[Job]) -> Run:
    run = Run(model, jobs)
    while active := run.active():
        request, cache = active[0], DynamicCache()
        new_ids = jobs[request].prompt
        while not run.is_done(request):
            logits = model.hf(torch.tensor([new_ids]), **{model.cache_argument: cache}).logits
            run.outputs[request].append(int(logits[0, -1].argmax()))
            run.log(fed={request: len(new_ids)}, keys=cache.layers[0].keys)
            new_ids = run.outputs[request][-1:]  # the one token that the cache has not seen
    return run


def attention(q: Tensor, k: Tensor, v: Tensor, positions: Tensor, layer: Layer) -> Tensor:
    """q: [new tokens, heads, head_size]. k, v: [all tokens, kv_heads, head_size]."""
    group = q.shape[1] // k.shape[1]  # query heads for each KV head
    k, v = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)
    scores = torch.einsum("qhd,khd->hqk", q, k) * layer.scale
    # A token sees itself and the past, as far as the window reaches.
    distance = positions[:, None] - torch.arange(len(k))
    scores = scores.masked_fill((distance < 0) | (distance >= layer.window), -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(dim=-1), v)


class ReservedCache:
    def __init__(self, model: Decoder) -> None:
        shape = model.shape
        self.keys = torch.empty(shape.layers, model.context, shape.kv_heads, shape.head_size)
        self.values = torch.empty_like(self.keys)

    def attend(self, positions: Tensor, layer: Layer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys, values = self.keys[layer.number], self.values[layer.number]
        keys[positions], values[positions] = k, v  # store the new tokens
        length = int(positions[-1]) + 1
        return attention(q, keys[:length], values[:length], positions, layer)  # look at all


from functools import partial


def generate(model: Decoder, jobs: list[Job]) -> Run:
    run = Run(model, jobs)
    while active := run.active():
        request, cache = active[0], ReservedCache(model)
        new_ids, stored = jobs[request].prompt, 0
        while not run.is_done(request):
            positions = torch.arange(stored, stored + len(new_ids))
            logits = model.forward(new_ids, positions, partial(cache.attend, positions), rows=[-1])
            run.outputs[request].append(int(logits.argmax()))
            stored += len(new_ids)
            run.log(fed={request: len(new_ids)}, stored=stored, allocated=model.context)
            new_ids = run.outputs[request][-1:]
        del cache  # before the next user's is made: with a long context, it is gigabytes
    return run
