# %% [markdown]
# # Lesson 5: continuous batching
#
# After lesson 4, a forward pass can hold any tokens of any sequences. What is left is to choose
# them. The part that chooses is the **scheduler**, and choosing afresh before every pass is
# **continuous batching**. With it, our parts make a whole engine.
#
# **On Colab, or away from the repository:** this notebook needs only minipaged and matplotlib. Put
# a copy of the repository in a folder `src`, and first run `%pip install ./src matplotlib`.

# %% tags=["build"]
from collections import deque

from minipaged import learn
from minipaged.learn import Decoder, Job, Policy, Run, pictures

lesson_4, lesson_3 = learn.lesson(4), learn.lesson(3)
Memory, PagedCache, Sequence = lesson_3.Memory, lesson_3.PagedCache, lesson_3.Sequence
Plan = lesson_4.Plan  # a list of (sequence, how many of its tokens to compute)

# %%
MODEL = learn.model_name("openai-community/gpt2")  # or any GPT-2 or Llama-family model
model = learn.load(MODEL)

# %% [markdown]
# ## What lesson 4 left
#
# Four users arrive a little apart. Their wait for the first token is counted in forward passes.

# %%
texts = ["The capital of France is", "Hello,", "夏目漱石の代表作は", "君達は"]
jobs = model.jobs(texts, max_new_tokens=[5, 12, 6, 9], arrivals=[0, 0, 1, 3])


def report(name: str, run: Run) -> None:
    waits = [run.first_token_delay(request) for request in range(len(run.jobs))]
    print(f"{name}: first tokens after {waits} passes.")
    print(f"All done in {len(run.steps)} passes and {run.seconds:.1f} s.")


lesson_4.generate(model, jobs[:1])  # compiles its kernel, which we do not want to time
static = lesson_4.generate(model, jobs)
report("Fixed batches", static)

# %% [markdown]
# ## A loop with a policy
#
# Keep two queues. **Running** sequences hold blocks; **waiting** ones hold none. Before each pass a
# **policy** may move sequences between them, and returns the plan. Its **budget** is the most
# tokens that the pass should hold.


# %% tags=["build"]
def new_pool(model: Decoder, num_blocks: int, block_size: int) -> tuple[Memory, PagedCache]:
    return Memory(num_blocks, block_size), PagedCache(model, num_blocks, block_size)


def serve(
    model: Decoder, jobs: list[Job], policy: Policy, budget: int, memory: Memory, cache: PagedCache
) -> Run:
    _, num_blocks, block_size, _, _ = cache.keys.shape
    if any(len(job.prompt) + job.max_new_tokens > num_blocks * block_size for job in jobs):
        raise ValueError("A request might not fit even alone, and would then wait for ever.")
    sequences = [Sequence(list(job.prompt)) for job in jobs]
    running, waiting = [], deque()
    run = Run(model, jobs)
    while active := run.active():
        waiting += [sequences[r] for r in active if sequences[r] not in [*running, *waiting]]
        plan = policy(running, waiting, memory, budget)
        lesson_4.step(model, cache, plan, lesson_4.cpu_attention)

        fed = {sequences.index(sequence): count for sequence, count in plan}
        for request in fed:
            run.outputs[request] = sequences[request].token_ids[len(jobs[request].prompt) :]
        lesson_3.log(run, fed, sequences, block_size)
        for request in filter(run.is_done, fed):
            running.remove(sequences[request])
            memory.free(sequences[request])
    return run


def pending(sequence: Sequence) -> int:
    """Known, but not stored: a whole prompt at first, then one token at a time."""
    return len(sequence.token_ids) - sequence.num_computed


# %% [markdown]
# ## First try: take turns
#
# Before paging, some servers gave up on batches, and **interleaved** users: one pass for each in
# turn, as in lesson 3. Nobody waits for a whole answer to end.
#
# **Predict.** Against fixed batches, what happens to the first tokens, and to the number of passes?


# %% tags=["build"]
def take_turns(running: list[Sequence], waiting: deque[Sequence], memory: Memory, _: int) -> Plan:
    sequence = waiting.popleft() if waiting else running.pop(0)  # newcomers first
    running.append(sequence)
    if not memory.grow(sequence):
        raise MemoryError("The pool is full.")
    return [(sequence, pending(sequence))]


# %%
interleaved = serve(model, jobs, take_turns, 64, *new_pool(model, num_blocks=32, block_size=4))
report("Taking turns", interleaved)

# %% [markdown]
# Everyone starts at once, but each pass fetches all the weights for a single user again. We want
# both: start at once, and share the pass.
#
# ## The scheduler, in three rules
#
# **Chunk.** A long prompt makes a long pass, and everyone else's text stalls meanwhile. So a
# sequence computes no more than what is left of the budget, and continues next time. This is
# **chunked prefill**. It needs nothing new: `num_computed` already says where to go on.


# %% tags=["build"]
def add_chunk(plan: Plan, sequence: Sequence, budget: int) -> None:
    left = budget - sum(count for _, count in plan)
    plan.append((sequence, min(pending(sequence), left)))


# %% [markdown]
# **Admit.** While there is budget, and the first in the queue can have blocks for its prompt, let
# it in. We set nothing aside for its answer. That is what lets more users fit.


# %% tags=["build"]
def admit(
    plan: Plan, running: list[Sequence], waiting: deque[Sequence], memory: Memory, budget: int
) -> None:
    while waiting and sum(count for _, count in plan) < budget and memory.grow(waiting[0]):
        running.append(waiting.popleft())
        add_chunk(plan, running[-1], budget)


# %% [markdown]
# **Preempt.** The price is that the pool can run out while answers grow. Then the youngest sequence
# is **preempted**: it gives up its blocks and goes to the front of the queue. It keeps its tokens,
# so nothing is lost but time; when it returns, they are computed again like one long prompt. The
# oldest is never the victim, so somebody always finishes.


# %% tags=["build"]
def schedule(
    running: list[Sequence], waiting: deque[Sequence], memory: Memory, budget: int
) -> Plan:
    plan, was_running = [], len(running)
    for sequence in list(running):  # oldest first
        while sequence in running and not memory.grow(sequence):
            youngest = running.pop()
            memory.free(youngest)
            waiting.appendleft(youngest)
        if sequence in running:
            add_chunk(plan, sequence, budget)
    if len(running) == was_running:  # after a preemption, there is no room to offer
        admit(plan, running, waiting, memory, budget)
    return plan


def generate(
    model: Decoder, jobs: list[Job], budget: int = 64, num_blocks: int = 64, block_size: int = 4
) -> Run:
    return serve(model, jobs, schedule, budget, *new_pool(model, num_blocks, block_size))


# %%
continuous = generate(model, jobs, budget=len(jobs[2].prompt) // 2 + 4)  # too small for C's prompt
learn.check_parity(continuous)
report("\nContinuous batching", continuous)
runs = {"Fixed batches": static, "Taking turns": interleaved, "Continuous batching": continuous}
learn.show(pictures.timelines(runs), "5_policies")

# %% [markdown]
# In the last panel, C's prompt goes in as chunks, beside the decodes of A and B. Passes are not
# equally long, as lesson 2 measured, so compare the seconds as well as the widths.
#
# ## Under pressure
#
# Now three new requests, in a pool only a little larger than the largest of them needs alone.
#
# **Predict.** Will the answers change?

# %%
crowd = model.jobs([texts[0], texts[1], "Cats are"], max_new_tokens=[10, 12, 9])
tight = max(len(job.prompt) + job.max_new_tokens for job in crowd) // 4 + 3
squeezed = generate(model, crowd, budget=12, num_blocks=tight)
learn.check_parity(squeezed)
fed = sum(sum(step.fed.values()) for step in squeezed.steps)
once = sum(len(job.prompt) + len(out) - 1 for job, out in zip(crowd, squeezed.outputs, strict=True))
print(f"\nIn {tight} blocks, {fed - once} of the {fed} tokens fed were computed a second time.")
smallest = min(len(job.prompt) + job.max_new_tokens for job in crowd)
at_once = max(len(step.fed) for step in squeezed.steps)
print(f"{at_once} ran at once. Reserving for whole answers, at most {4 * tight // smallest} would.")
learn.show(pictures.timelines({f"A pool of {tight} blocks": squeezed}), "5_preemption")

# %% [markdown]
# They do not: the same tokens give the same keys and values. A gap in a row is a preemption. The
# numbers after it count the tokens computed again, plus the one new token.
#
# ## All three parts in the real engine
#
# Your allocator from lesson 3, your kernel from lesson 4 and your scheduler, running together. We
# record the run. Step through it with the buttons or the arrow keys; a still picture comes first,
# for viewers that do not run scripts.

# %%
from minipaged.trace import record

parts = {"allocator": lesson_3.BlockPool, "attention": lesson_4.cpu_attention, "policy": schedule}
sizes = {"block_size": 4, "num_blocks": tight, "max_model_len": 4 * tight}
llm = learn.engine_with(model, **parts, **sizes, max_num_batched_tokens=12)
with record(llm) as trace:
    learn.check_parity(learn.run_engine(llm, model, crowd))
print(f"\nCalls to your parts: {dict(llm.calls)}. Preemptions: {llm.engine.stats().preemptions}.")
learn.show(trace, "5_trace")

# %% [markdown]
# The engine's own scheduler has the same three rules: `_grow` preempts, `_admit` admits, and the
# loop in `schedule` cuts chunks. It adds a limit on the number of sequences, and what lesson 6 is
# about: forks, held sequences, and prompts that start from cached blocks.
#
# It also shares each pass fairly. One user may send a thousand prompts at once, and with a plain
# queue everybody else would wait for all of them. So `fair_order` takes sequences from the users in
# turn. When every user has one sequence, as here, that is the order that you wrote: running
# sequences first, and then the queue.
#
# vLLM's scheduler is `schedule` in `vllm/v1/core/sched/scheduler.py`.

# %%
learn.show_source("minipaged.engine.scheduler:Scheduler")

# %% [markdown]
# ## The ladder
#
# Every stage of the course on the same eight requests, some arriving late. The rungs without paging
# run on Transformers' own cache, as such servers did. The last is the finished engine with its
# tuned CPU kernels, which take half a minute to compile the first time.
#
# **Predict.** Which stages buy memory, and which buy speed?

# %%
ladder = learn.climb_ladder(model)
print(ladder)
learn.show(pictures.ladder(ladder), "5_ladder")

# %% [markdown]
# Block tables buy memory alone; the kernel and the scheduler then fill each pass with useful work.
# Padding can cost as much as batching saves, and close rungs swap places from run to run. The last
# rung schedules as we do, so its lead comes from its matrix kernels.
#
# ## Exercises
#
# Replace the `raise` with your answer. Solutions are in `lessons/solutions/`.


# %% tags=["exercise"]
def split_budget(pending_tokens: list[int], budget: int) -> list[int]:
    """How many tokens each sequence computes, served in order. Those left out get 0."""
    raise NotImplementedError


learn.check(split_budget)


# %% tags=["exercise"]
def count_victims(blocks_held: list[int], num_free: int, needed: int) -> int:
    """How many sequences must be preempted for `needed` blocks to be free in all.

    blocks_held: one entry for each running sequence, from the oldest to the youngest.
    """
    raise NotImplementedError


learn.check(count_victims)

# %% [markdown]
# ## What is still wasted

# %%
opening = "You are a patient teacher. Answer briefly, and in plain words. Question:"
alike = model.jobs([f"{opening} What is {topic}?" for topic in ("rain", "a prime", "RAM")], 2)
first_pass = generate(model, alike, budget=256).steps[0]
common = len(model.jobs([opening], 1)[0].prompt)
print(f"Of {first_pass.stored} tokens stored, {2 * common} repeat another user's.")

# %% [markdown]
# Users who begin alike store the same keys and values again and again. With block tables the cure
# is near: let two tables point at one block. That is lesson 6.
