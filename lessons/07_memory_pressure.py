# %% [markdown]
# # Lesson 7: memory pressure
#
# Nobody knows how long an answer will be. A server can deal with that in two ways: **reserve** room
# before it admits a request, or admit freely and preempt when it must. We build both, and then
# repeat the main experiment of the PagedAttention paper (Kwon et al., arXiv 2309.06180).
#
# **On Colab, or away from the repository:** this notebook needs only minipaged and matplotlib. Put
# a copy of the repository in a folder `src`, and first run `%pip install ./src matplotlib`.

# %% tags=["build"]
from collections import deque

from minipaged import learn
from minipaged.learn import Decoder, Job, Policy, Run, pictures

lesson_5 = learn.lesson(5)
Memory, PagedCache, Sequence = lesson_5.Memory, lesson_5.PagedCache, lesson_5.Sequence
Plan = lesson_5.Plan

# %%
MODEL = learn.model_name("openai-community/gpt2")  # or any GPT-2 or Llama-family model
model = learn.load(MODEL)

# %% [markdown]
# ## What lesson 6 left
#
# Six users, and a pool of 48 slots. Let this server's context be 32 tokens.

# %%
SLOTS, CONTEXT = 48, 32
texts = ["The capital of France is", "Hello,", "Cats are", "In 1969,", "My plan is to", "Rain is"]
jobs = model.jobs(texts, max_new_tokens=[12, 4, 14, 11, 12, 5])


def report(name: str, run: Run) -> None:
    once = sum(len(job.prompt) + len(out) - 1 for job, out in zip(jobs, run.outputs, strict=True))
    again = sum(sum(step.fed.values()) for step in run.steps) - once
    users = max(step.details.get("users", len(step.fed)) for step in run.steps)
    print(f"{name:<24}{users} at once, {len(run.steps):>2} passes, {again:>2} tokens recomputed")


report("Admit, and preempt", lesson_5.generate(model, jobs, num_blocks=SLOTS // 4))

# %% [markdown]
# ## Reserving
#
# To avoid preemption, guess each answer's length, and admit a request only if all the guesses fit.
# We put that in front of lesson 5's scheduler, which sees only those whom we let through.


# %% tags=["build"]
def reserving(guess: int, slots: int, context: int) -> Policy:
    reserved: dict[Sequence, int] = {}

    def policy(
        running: list[Sequence], waiting: deque[Sequence], memory: Memory, budget: int
    ) -> Plan:
        let_in = deque()
        for sequence in list(waiting):
            reserved.setdefault(sequence, min(len(sequence.token_ids) + guess, context))
            others = [*running, *let_in]
            if others and sum(reserved[each] for each in [*others, sequence]) > slots:
                break
            let_in.append(waiting.popleft())
        plan = lesson_5.schedule(running, let_in, memory, budget)
        waiting.extendleft(reversed(let_in))  # those that it left out, or preempted
        return plan

    return policy


# %% [markdown]
# One number now spans the whole range. The **worst case** guesses the context. A **learned
# reserve** guesses a length that would have covered nine in ten past answers; it needs only their
# token counts, never anyone's text. And a guess of 0 is lesson 5.
#
# **Predict.** Which guess finishes in the fewest passes?

# %%
past_answers = [9, 3, 12, 7, 13, 5, 11, 8, 20, 6]
learned = sorted(past_answers)[8]
runs = {}
for name, guess in {"Worst case": CONTEXT, f"Learned: {learned}": learned, "No reserve": 0}.items():
    pool = lesson_5.new_pool(model, SLOTS // 4, block_size=4)
    runs[name] = lesson_5.serve(model, jobs, reserving(guess, SLOTS, CONTEXT), 64, *pool)
    report(name, runs[name])
learn.show(pictures.timelines(runs), "7_reserving")

# %% [markdown]
# A reserve is memory that stands idle in case it is needed, and so it is users who wait. With
# blocks, being wrong costs only a preemption, and we can afford not to guess at all.
#
# ## When the guess is too low
#
# Servers before paging could not preempt: a wrong guess meant an out-of-memory error in the middle
# of somebody's answer. `learn.baselines` holds such servers, on Transformers' own cache. This one
# interleaves users at batch size 1. Where the original would crash, it counts an overflow, and
# throws one user's cache away.
#
# Besides the worst case and the learned reserve, it has a third rule: watch memory as it grows, and
# admit only while some slots stay free. We keep one context's worth.
#
# **Predict.** Yesterday everyone asked for one-word answers, and the server learned from that. What
# happens today?

# %%
from minipaged.learn.baselines import FixedReserve, LearnedReserve, WorstCase, interleaved

rules = {
    "Worst case": WorstCase(CONTEXT),
    "Keep one context free": FixedReserve(CONTEXT),
    "Learned": LearnedReserve(past_answers),
    "Learned from yesterday": LearnedReserve([1, 2] * 20),
}
for name, rule in rules.items():
    run = interleaved(model, jobs, SLOTS, rule)
    report(name, run)
    if overflows := sum(len(step.details.get("dropped", ())) for step in run.steps):
        print(f"{'':<24}Memory overflowed. Caches thrown away: {overflows}.")
print()
learn.check_parity(run)

# %% [markdown]
# The past is only a guide, and an overflow was a crash. That is why a reserve had to be generous.
#
# ## Swap
#
# A preempted sequence need not lose its keys and values. A GPU's computer, the **host**, usually
# has memory to spare, so we can **swap** the blocks out to it, and later back in, to whichever
# blocks are free then. Host memory is bounded too: when it is full, we recompute as before.
#
# The scheduler calls only `grow` and `free`, so we slip this between it and the memory.


# %% tags=["build"]
class Swapping:
    def __init__(self, memory: Memory, cache: PagedCache, host_blocks: int) -> None:
        self.memory, self.cache, self.host_blocks = memory, cache, host_blocks
        self.saved = {}

    def free(self, sequence: Sequence) -> None:
        table = sequence.block_table
        if len(table) <= self.host_blocks:
            self.host_blocks -= len(table)
            keys, values = self.cache.keys[:, table].cpu(), self.cache.values[:, table].cpu()
            self.saved[sequence] = sequence.num_computed, len(table), keys, values
        self.memory.free(sequence)

    def grow(self, sequence: Sequence) -> bool:
        if not self.memory.grow(sequence):
            return False
        if sequence in self.saved:
            sequence.num_computed, count, keys, values = self.saved.pop(sequence)
            table = sequence.block_table[:count]
            self.cache.keys[:, table], self.cache.values[:, table] = keys, values
            self.host_blocks += count
        return True


def generate(
    model: Decoder,
    jobs: list[Job],
    guess: int = 0,
    host_blocks: int = 0,
    num_blocks: int = 12,
    block_size: int = 4,
) -> Run:
    memory, cache = lesson_5.new_pool(model, num_blocks, block_size)
    swapping = Swapping(memory, cache, host_blocks)
    choose = reserving(guess, num_blocks * block_size, model.context)

    def policy(running: list[Sequence], waiting: deque[Sequence], _: Memory, budget: int) -> Plan:
        return choose(running, waiting, swapping, budget)

    return lesson_5.serve(model, jobs, policy, 64, memory, cache)


# %%
swapped = generate(model, jobs, host_blocks=12)
learn.check_parity(swapped)
print()
report("Recompute", runs["No reserve"])
report("Swap", swapped)

# %% [markdown]
# ## In the real engine
#
# First your reserving policy, in place of the engine's scheduler. Then the engine's own swap, with
# three of the users: step to where the pool is full, and follow the blocks out and back.

# %%
from minipaged.trace import record

sizes = {"block_size": 4, "max_model_len": CONTEXT}
llm = learn.engine_with(model, policy=reserving(learned, SLOTS, CONTEXT), num_blocks=12, **sizes)
assert learn.run_engine(llm, model, jobs).outputs == swapped.outputs
print(f"The same tokens. The engine called your policy {llm.calls['policy']} times.\n")

swap = {"preemption_mode": "swap", "enable_prefix_caching": False}
llm = learn.engine_with(model, **swap, num_blocks=8, **sizes)
with record(llm) as trace:
    learn.check_parity(learn.run_engine(llm, model, jobs[::2]))
print(f"\nSwaps: {llm.engine.stats().swaps}.")
learn.show(trace, "7_swap")

# %% [markdown]
# The engine's version adds two things: a sequence may be forked while it is swapped out, and blocks
# that the prefix cache still has need not come back. The paper's vLLM had both ways to preempt.
# Today's only recomputes, in `vllm/v1/core/sched/scheduler.py`; we will see why that is enough.

# %%
learn.show_source("minipaged.memory.swap:SwappingBlockManager")

# %% [markdown]
# ## The paper's experiment, simulated
#
# The paper serves OPT-13B on an A100, with 15,700 slots and a context of 2,048. We have no A100,
# but the scheduler and the block manager need no model. `learn.simulator` drives the engine's own
# with made-up requests. **Everything from here to the exercises is simulated**, but for one curve.
#
# - Requests arrive at random. Their lengths are log-normal, with the means of the paper's ShareGPT
#   data: 161 tokens in, 338 out. The paper gives no spread; we take a sigma of 1.1.
# - A step's time is that of reading the weights and K/V, plus its arithmetic, at 70% of the A100's
#   data sheet (`simulator.CostModel`).
# - Three baselines reserve one unbroken stretch for each request. Their guess is the whole context,
#   or the true length rounded up to a power of two, or the true length itself, which no real server
#   knows. Stretches come from a **buddy allocator**, which deals only in powers of two: a request
#   for 600 slots takes a piece of 1,024.
#
# A slot that holds no token is *reserved for later* (its token will come), or *internal* waste
# (its token never will), or *external* waste (the allocator's rounding, and holes). We send more
# than any system can serve, and look at memory while requests are waiting.
#
# **Predict.** The third baseline knows the future. How much of its memory holds tokens?

# %%
from minipaged.learn.simulator import SYSTEMS, draw_arrivals, simulate

PAPER = {  # % holding tokens, reserved, internal, external; requests in a batch
    "reserve max": ([20.4, 13.3, 57.3, 8.9], 7.00),
    "reserve power of two": ([26.8, 17.9, 13.6, 41.6], 9.81),
    "reserve exact": ([38.2, 25.2, 0.0, 36.6], 13.62),
    "paged": ([96.3, 0.0, 0.0, 3.7], 30.42),  # it does not split this waste
}
overload = draw_arrivals("ShareGPT", count=1000, rate=8)
results = {system: simulate(overload, system) for system in SYSTEMS}
print(f"{'':<22}{'% holding tokens':>22}{'requests in a batch':>24}")
print(f"{'':<22}{'simulated':>14}{'paper':>8}{'simulated':>16}{'paper':>8}")
bars = {}
for system, (shares, batch) in PAPER.items():
    ours = results[system]
    print(f"{system:<22}{ours.memory['tokens']:>14.1f}{shares[0]:>8}{ours.batch:>16.1f}{batch:>8}")
    bars |= {f"{system}: simulated": list(ours.memory.values()), f"{system}: paper": shares}
learn.show(pictures.memory_shares("Where KV memory goes", bars), "7_waste")

# %% [markdown]
# The order is the paper's. Even knowing the future fills under half of the memory, since a request
# holds its final size from its first token, rounded up.
#
# Our baselines do a few points better than the paper's, although their batches are no larger. The
# first row shows why. Both sides run exactly seven requests there, so only the lengths can differ:

# %%
ours, papers = results["reserve max"].memory["tokens"], PAPER["reserve max"][0][0]
each = [share / 100 * 15_700 / 7 for share in (ours, papers)]
print(f"A running request holds {each[0]:.0f} tokens here, and {each[1]:.0f} in the paper.")

# %% [markdown]
# The means are equal, so the likely cause is the spread: long requests stay longest, and a
# log-normal has a long tail. That one ratio, about 1.2, accounts for most of the gap in all three
# rows, the widest included. The tail lowers our external waste too, as a request that reaches the
# context is a power of two already. We could tune sigma until the rows agree, but then the
# agreement would show nothing.
#
# ## What the memory buys
#
# More users in a batch means more tokens for each reading of the weights. The paper's measure is
# **normalised latency**: a request's whole time, waiting included, divided by its answer's length.
# It stays flat until requests come faster than they leave. Each point here is only 160 requests; in
# a longer run, the queue and the curve would climb further.

# %%
rates = (0.4, 0.8, 1.2, 2, 3, 5)
loads = {rate: draw_arrivals("ShareGPT", 160, rate) for rate in rates}
latency = {
    system: {rate: simulate(load, system).seconds_per_token for rate, load in loads.items()}
    for system in SYSTEMS
}
labels = "Simulated latency against load", "requests a second", "seconds a token"
learn.show(pictures.curves(*labels, latency, top=0.5), "7_latency")
gain = results["paged"].requests_per_second / results["reserve exact"].requests_per_second
print(f"Simulated: paging serves {gain:.1f} times as many requests as knowing the future does.")

# %% [markdown]
# ## The size of a block
#
# Small blocks waste less. Large ones are faster to swap, as each is one transfer, and faster to
# read. The simulator's clock knows nothing of the reading, so we time that for real, with the
# engine's CPU kernel on this machine.

# %%
import timeit
from collections import defaultdict
from functools import partial

import torch

from minipaged.runner import flatten
from minipaged.sequence import Chunk
from minipaged_kernels.cpu import CpuBackend

used, slowness, speed = defaultdict(dict), defaultdict(dict), {}
short, long = draw_arrivals("Alpaca", 1000, rate=1000), draw_arrivals("ShareGPT", 120, rate=8)
cpu = CpuBackend()
for size in (1, 2, 4, 8, 16, 32, 64, 128, 256):
    recompute, swap = (simulate(long, block_size=size, swap=mode) for mode in (False, True))
    used["ShareGPT, simulated"][size] = recompute.memory["tokens"]
    used["Alpaca, simulated"][size] = simulate(short, block_size=size).memory["tokens"]
    slowness["recompute"][size] = recompute.seconds_per_token
    slowness["swap"][size] = swap.seconds_per_token

    cache = cpu.allocate_cache(16 * 512 // size, size, kv_heads=12, head_size=64)
    cache.keys[:] = cache.values[:] = 0.1
    tables = torch.randperm(len(cache.keys)).view(16, -1).tolist()  # 16 users of 512 tokens
    batch = flatten([Chunk(Sequence([0] * 512, 511, table), 511, 512) for table in tables], size)
    attend = partial(cpu.attention, cpu.array(torch.randn(16, 12, 64)), cache, batch, 0.125)
    speed[size] = 1 / min(timeit.repeat(attend, number=1, repeat=10))

used["kernel speed, measured, % of its best"] = {
    size: 100 * each / max(speed.values()) for size, each in speed.items()
}
title = "Memory holding tokens, and attention's speed"
learn.show(pictures.curves(title, "block size", "%", used, log_x=True), "7_block_size")
labels = "Simulated latency under overload", "block size", "seconds a token"
learn.show(pictures.curves(*labels, slowness, log_x=True), "7_swap_or_recompute")

# %% [markdown]
# The paper found 16 to 128 best on ShareGPT, and 16 to 32 on Alpaca, whose short requests leave
# large blocks mostly empty. Hence the usual 16. It also found swap and recompute comparable from 16
# to 64. Recomputing is one long prefill, which is quick for each token, and needs no second pool.
#
# ## Exercises
#
# Replace the `raise` with your answer. Solutions are in `lessons/solutions/`.


# %% tags=["exercise"]
def learned_guess(past: list[int], percent: int) -> int:
    """The smallest guess that at least `percent` % of these answer lengths do not exceed."""
    raise NotImplementedError


learn.check(learned_guess)


# %% tags=["exercise"]
def buddy_waste(prompt: int, answer: int, guess: int, context: int) -> tuple[int, int]:
    """One request's internal and external waste, in slots, under the paper's baselines.

    It reserves its prompt plus `guess`, within the context, and will use prompt plus `answer`.
    """
    raise NotImplementedError


learn.check(buddy_waste)

# %% [markdown]
# ## What is still wasted

# %%
for rate in (1, 3, 6):
    print(f"Offered {rate} a second. {simulate(draw_arrivals('ShareGPT', 300, rate))}")

# %% [markdown]
# Past its limit, even a paged server only grows its queue, and everyone's time is wasted. A real
# one must say no, and a real service needs more than one. That is lesson 8.
