# %% [markdown]
# # Lesson 2: padded batching
#
# Lesson 1 served one user at a time. Here several share each forward pass. That takes far fewer
# passes, and brings a new kind of waste.
#
# **On Colab, or away from the repository:** this notebook needs only minipaged and matplotlib. Put
# a copy of the repository in a folder `src`, and first run `%pip install ./src matplotlib`.

# %% tags=["build"]
import torch
from torch import Tensor
from transformers import DynamicCache

from minipaged import learn
from minipaged.learn import Decoder, Job, Run, pictures

# %%
MODEL = learn.model_name("openai-community/gpt2")  # or any GPT-2 or Llama-family model
model = learn.load(MODEL)

# %% [markdown]
# ## What lesson 1 left
#
# Four users arrive together, with prompts and answers of different lengths. `learn.lesson(1)` gives
# us the code from that lesson.

# %%
texts = ["The capital of France is", "Hello,", "When the rain stopped, we walked to", "君達は"]
limits = [3, 12, 5, 6]
jobs = model.jobs(texts, limits)
in_turn = learn.lesson(1).generate(model, jobs)
print(f"One at a time: {len(in_turn.steps)} forward passes, {in_turn.seconds:.1f} s.")
print(f"The last user's first token comes with pass {in_turn.first_token_delay(3)}.")

# %% [markdown]
# A decode pass fetches every weight of the model from memory, and uses each just once. The
# processor mostly waits. If several users' tokens go through together, as a **batch**, one fetch
# serves them all.
#
# **Predict.** How much longer does a pass take for 16 users than for one?

# %%
import timeit
from functools import partial

milliseconds = {}
for users in (1, 2, 4, 8, 16, 32):
    one_pass = partial(model.hf, torch.ones(users, 1, dtype=torch.long), use_cache=False)
    milliseconds[users] = 1000 * min(timeit.repeat(one_pass, number=1, repeat=3))
lines = {
    "together": milliseconds,
    "in turn (users × the time of one)": {n: n * milliseconds[1] for n in milliseconds},
}
learn.show(pictures.curves("One token for each user", "users", "ms", lines), "2_batch_cost")
print(f"16 users cost {milliseconds[16] / milliseconds[1]:.1f} times as much as one.")

# %% [markdown]
# ## Making the prompts rectangular
#
# A batch is a tensor `[users, tokens]`, so every row must be as long as the longest. Short rows are
# filled with a dummy token, **PAD**. It goes on the left, so that each row's newest token is in the
# last column. A **mask** of the same shape says which cells are real.


# %% tags=["build"]
PAD = 0  # any token will do, as the mask hides it


def left_pad(prompts: list[list[int]]) -> tuple[Tensor, Tensor]:
    """Token ids and mask, both [users, longest prompt]."""
    width = max(map(len, prompts))
    token_ids = [[PAD] * (width - len(prompt)) + prompt for prompt in prompts]
    mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    return torch.tensor(token_ids), torch.tensor(mask)


# %% [markdown]
# The model also needs each token's **position** in its own text. After padding, that is no longer
# its column, but the number of real tokens before it.


# %% tags=["build"]
def positions_of(mask: Tensor) -> Tensor:
    return (mask.cumsum(dim=1) - 1).clamp(min=0)


# %%
_, mask = left_pad([job.prompt for job in jobs])
print(f"mask\n{mask}\npositions\n{positions_of(mask)}")

# %% [markdown]
# ## Decoding the batch
#
# Each pass adds a column. The cache is one rectangular tensor too, so a row that has finished stays
# in it, and is fed PAD until the slowest row is done.


# %% tags=["build"]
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


# %%
batched = generate(model, jobs)
learn.check_parity(batched)
print(f"\nBatched: {len(batched.steps)} forward passes, {batched.seconds:.1f} s.")

# %% [markdown]
# **Predict.** Suppose we forget the mask. Does the model fail, or only some of the rows? Which?

# %%
learn.check_parity(generate(model, jobs, use_mask=False), must_match=False)

# %% [markdown]
# No error is raised. The model takes PAD for text, and its positions shift too. A padded row may be
# lucky, but only the longest prompt is safe. The *logit gap* says how far apart the two tokens
# scored: near 0 is rounding, and more is a bug. Serving bugs tend to look like this, fluent and
# wrong, which is why we check parity at every stage.
#
# ## The cost of the rectangle
#
# This is the tensor that the correct run ended with. Every cell, PAD or not, went through the model
# and has a slot in the KV cache. A `…` is a token that holds only part of a character.

# %%
learn.show(pictures.padded_batch(batched), "2_padded_grid")

# %% [markdown]
# And real users do not arrive together. Here are the same four again, a pass or two apart. We count
# time in forward passes, so the picture is the same on any machine.

# %%
staggered = generate(model, model.jobs(texts, limits, arrivals=[0, 0, 1, 3]))
learn.check_parity(staggered)
runs = {"Arriving together": batched, "Arriving one after another": staggered}
learn.show(pictures.timelines(runs), "2_timelines")
print(f"C arrives one pass late, and needs {staggered.first_token_delay(2)} passes for a token.")

# %% [markdown]
# ## Exercises
#
# Replace the `raise` with your answer. Solutions are in `lessons/solutions/`.


# %% tags=["exercise"]
def pad_cells(prompt_lengths: list[int], answer_lengths: list[int]) -> int:
    """How many cells are PAD in a batch's final grid. Both lists have one entry a user."""
    raise NotImplementedError


learn.check(pad_cells)


# %% tags=["exercise"]
def last_logits(logits: Tensor, mask: Tensor) -> Tensor:
    """Had we padded on the right: the logits of each row's last real token.

    logits: [users, tokens, vocabulary]. mask: [users, tokens], ones and then zeros.
    Returns [users, vocabulary].
    """
    raise NotImplementedError


learn.check(last_logits)

# %% [markdown]
# ## What is still wasted

# %%
print(f"Averaged over all passes, {1 - batched.useful_share:.0%} of the cache held PAD.")

# %% [markdown]
# That counts only the slots that exist so far. A server that must not run out still has to budget a
# whole context for every row. Finished rows take up work, and latecomers wait outside.
#
# All of this has one cause: the cache is a single rectangle. Lesson 3 breaks it into pieces.
