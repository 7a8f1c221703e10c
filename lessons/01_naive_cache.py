# %% [markdown]
# # Lesson 1: the naive cache
#
# What a language model costs to serve is set by how many users fit in memory at once. This lesson
# finds out what takes the memory. You will write text with a real model three times, a small step
# apart, and end with a server that is correct, quick, and almost entirely empty.
#
# **On Colab, or away from the repository:** this notebook needs only minipaged and matplotlib. Put
# a copy of the repository in a folder `src`, and first run `%pip install ./src matplotlib`.

# %% tags=["build"]
import torch
from torch import Tensor

from minipaged import learn
from minipaged.learn import Decoder, Job, Layer, Run, pictures

# %%
MODEL = learn.model_name("openai-community/gpt2")  # or any GPT-2 or Llama-family model
model = learn.load(MODEL)
print(model.shape)

# %% [markdown]
# ## Writing one token at a time
#
# A model reads **tokens**, numbered pieces of text. One run of the model is a **forward pass**. For
# each position it gives **logits**, a score for every token that could come next. **Greedy
# decoding** takes the best one, appends it, and goes round again.
#
# Two helpers keep the books throughout the course. A `Job` is one user's request: a prompt and a
# limit. A `Run` holds the answers, knows when one is done (at its limit, or at the model's end
# token), and keeps a log from which the pictures are drawn.


# %% tags=["build"]
def generate_without_cache(model: Decoder, jobs: list[Job]) -> Run:
    run = Run(model, jobs)
    while active := run.active():
        request = active[0]  # one user at a time
        token_ids = jobs[request].prompt + run.outputs[request]
        logits = model.hf(torch.tensor([token_ids]), use_cache=False).logits  # [1, tokens, vocab]
        run.outputs[request].append(int(logits[0, -1].argmax()))
        run.log(fed={request: len(token_ids)})
    return run


# %% [markdown]
# **Predict.** Will the 60th new token take as long as the first, or longer? By how much?

# %%
story = model.jobs(["The history of the printing press begins"], max_new_tokens=60)
uncached = generate_without_cache(model, story)
first, last = uncached.steps[:2][-1], uncached.steps[-1]  # the very first pass includes warming up
print(uncached.text(0))
print(f"\nSecond pass: {first.fed[0]} tokens fed, {first.seconds * 1000:.0f} ms.")
print(f"Last pass:   {last.fed[0]} tokens fed, {last.seconds * 1000:.0f} ms.")

# %% [markdown]
# ## Remembering keys and values
#
# Every pass works through the whole text again, and nearly all of that is repeated work.
#
# Tokens meet in only one place, **attention**. In each layer a token makes a **query**, a **key**
# and a **value**. Its query is compared with the keys of all tokens up to itself, and it receives a
# mix of their values. A token never looks ahead, so its key and value never change once made. Keep
# them, and a new token needs only its own row computed. That store of keys and values (**K/V**) is
# the **KV cache**.
#
# Transformers has one. The argument that takes it was called `past_key_values`, and is called
# `cache` in newer versions; `model.cache_argument` is the name that yours uses.

# %% tags=["build"]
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


# %%
cached = generate_with_hf_cache(model, story)
times = {
    name: {tick + 1: 1000 * step.seconds for tick, step in enumerate(run.steps) if tick}
    for name, run in [("no cache", uncached), ("KV cache", cached)]
}
learn.show(pictures.curves("Time per token", "new token", "ms", times), "1_time_per_token")
print(f"No cache: {uncached.seconds:.1f} s. KV cache: {cached.seconds:.1f} s.")

# %% [markdown]
# The first pass, which feeds the whole prompt, is called **prefill**. Each later pass feeds one
# token, and is called **decode**. Here is the first layer's key tensor as decoding goes on. Its
# shape is `[batch, heads, tokens, head size]`: attention runs as several **heads** side by side.

# %%
for tick, step in enumerate(cached.steps[:4], start=1):
    keys = step.details["keys"]
    print(f"After pass {tick}: keys {list(keys.shape)} at address {keys.data_ptr():#x}")

# %% [markdown]
# The address changes every time. A tensor is one unbroken stretch of memory, and cannot grow where
# it is. So Transformers makes a longer one and copies everything over.
#
# ## Reserving the worst case
#
# For one user that is fine. A server has many caches growing at once, does not know where any
# will stop, and must not run out of memory half-way. The simple, safe answer is to give each user,
# up front, room for the model's whole **context**: the longest text it can handle.
#
# To build that, we take attention into our own hands. `model.forward(ids, positions, attend, rows)`
# runs everything else, calls our `attend(layer, q, k, v)` in each layer, and returns the logits of
# the listed rows. `layer` holds the layer's number, the scale of its scores, and its **sliding
# window**: how far back a token may look, which some models limit. Some also keep fewer **KV
# heads** than query heads, to shrink the cache.
#
# First the arithmetic, which stays the same for the whole course.


# %% tags=["build"]
def attention(q: Tensor, k: Tensor, v: Tensor, positions: Tensor, layer: Layer) -> Tensor:
    """q: [new tokens, heads, head_size]. k, v: [all tokens, kv_heads, head_size]."""
    group = q.shape[1] // k.shape[1]  # query heads for each KV head
    k, v = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)
    scores = torch.einsum("qhd,khd->hqk", q, k) * layer.scale
    # A token sees itself and the past, as far as the window reaches.
    distance = positions[:, None] - torch.arange(len(k))
    scores = scores.masked_fill((distance < 0) | (distance >= layer.window), -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(dim=-1), v)


# %% [markdown]
# Then the storage. A **slot** is the room for one token's keys and values, in all layers. The token
# at position 5 goes in slot 5.


# %% tags=["build"]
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


# %% tags=["build"]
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


# %% [markdown]
# Every stage of the course must give exactly the tokens of Hugging Face's own `generate`. We call
# that **parity**, and check it live. Two prompts are Japanese, where one character can take several
# tokens. An English model has little to say in reply, but it must be the same little.
# Requests are lettered A, B, C; `�` is a character that the limit cut in half.

# %%
jobs = model.jobs(["The capital of France is", "夏目漱石の代表作は", "君達は"], max_new_tokens=9)
learn.check_parity(generate(model, jobs))

# %% [markdown]
# ## What it wastes
#
# **Predict.** A short exchange stores 13 tokens. What share of its reserved slots holds anything?

# %%
(short,) = model.jobs(["The capital of France is"], max_new_tokens=1)
short.max_new_tokens = 14 - len(short.prompt)  # the last token is chosen, but never stored
end = generate(model, [short]).steps[-1]
slots = [(0, slot < end.stored) for slot in range(min(end.allocated, 1024))]
title = f"{end.stored} slots in use, {end.allocated - end.stored:,} empty"
title += " (the first 1,024 are drawn)" if end.allocated > 1024 else ""
learn.show(pictures.memory({title: slots}), "1_reserved_slots")
print(f"A slot takes {model.kv_bytes_per_token / 1e3:.0f} KB.")
print(f"Reserved: {end.allocated * model.kv_bytes_per_token / 1e6:.0f} MB.")
print(f"In use: {end.stored / end.allocated:.1%} of that.")

# %% [markdown]
# Now at full size. Llama 2 7B has 32 layers, 32 KV heads of 128 numbers each and a context of
# 4,096, and runs on 2-byte numbers. A server that reserves the worst case needs
#
# > memory = weights + users × context × bytes per slot

# %%
slot_bytes = 2 * 32 * 32 * 128 * 2  # a key and a value, in each layer and head
spare = 24e9 - 7e9 * 2  # what the weights leave of a 24 GB card
print(f"A slot: {slot_bytes / 1e6:.2f} MB. A whole context: {4096 * slot_bytes / 1e9:.1f} GB.")
print(f"Users that fit, reserving the whole context: {spare // (4096 * slot_bytes):.0f}")
print(f"Users that would fit, holding 300 tokens each: {spare // (300 * slot_bytes):.0f}")

# %% [markdown]
# ## Exercises
#
# Replace the `raise` with your answer. The checker tries fresh random inputs, and names the likely
# mistake. Solutions are in `lessons/solutions/`.


# %% tags=["exercise"]
def tokens_fed(prompt_length: int, new_tokens: int, cached: bool) -> int:
    """How many tokens go through the model, over all passes, to write `new_tokens` (1 or more)."""
    raise NotImplementedError


learn.check(tokens_fed)


# %% tags=["exercise"]
def worst_case_users(
    memory: int,  # bytes
    weights: int,  # bytes
    context: int,
    layers: int,
    kv_heads: int,
    head_size: int,
    bytes_per_number: int,
) -> int:
    """How many users fit, if each reserves a whole context."""
    raise NotImplementedError


learn.check(worst_case_users)

# %% [markdown]
# ## What is still wasted
#
# Two things. Nearly all the memory we set aside stays empty; lesson 3 mends that. And we serve one
# user at a time while the others wait. Lesson 2 tries the obvious cure.
