# %% [markdown]
# # Lesson 5: continuous batching
#
# After lesson 4, a forward pass can hold any tokens of any sequences. What is left is to choose
# them. The part of an engine that chooses is the **scheduler**.
#
# You will write its three rules: whom to let in, how to keep a pass short, and what to do when
# memory runs out. With them, your parts make a whole engine, which you can take away with you.
#
# *In the workbook, you write the cells under each heading **Part**; in the worked edition they are
# filled in. Away from the repository, as on Colab, put a copy of it in a folder `src`, and first
# run `%pip install "./src[serve]" matplotlib`.*

# %%
from minipaged import learn

course = learn.start(lesson=5)

# %% tags=["build"]
from collections import deque
from collections.abc import Callable

from minipaged.learn import Decoder, Job, Run, diagrams, pictures

lesson_3, lesson_4 = course.lesson(3), course.lesson(4)
Memory, PagedCache, Sequence = lesson_3.Memory, lesson_3.PagedCache, lesson_3.Sequence
Plan = lesson_4.Plan  # a list of (sequence, how many of its tokens to compute)
paged_attention, run_pass = lesson_4.paged_attention, lesson_4.run_pass

# %%
MODEL = learn.model_name("openai-community/gpt2")  # or any GPT-2 or Llama-family model
model = learn.load(MODEL)

# %% [markdown]
# ## What lesson 4 left
#
# A user feels two kinds of delay. The **time to first token** (TTFT) runs from sending the prompt
# until the answer starts. It is made of the wait in the queue, and the prefill. The **inter-token
# latency** (ITL) is the gap between one token of the answer and the next. It is normally the length
# of one pass.
#
# Twelve users arrive one pass apart. Most want a short answer, and a few want a long one. Lesson 4
# serves them in static batches, each of which runs until its slowest answer is done.

# %%
import statistics
from itertools import pairwise

TOPICS = "rain bread chess tides glass maps bees salt owls tea ice wool"
limits = [20, 5, 6, 20, 4, 6, 5, 7, 12, 4, 9, 5]
crowd = model.jobs([f"What I know about {topic}:" for topic in TOPICS.split()], limits, range(12))


def report(name: str, run: Run) -> None:
    times = [run.token_times(request) for request in range(len(run.jobs))]
    ttft = statistics.mean(each[0] for each in times)
    itl = statistics.mean(b - a for each in times for a, b in pairwise(each))
    print(f"{name:<20}{len(run.steps):>4} passes{run.tokens_per_second:>5.0f} tokens/s", end="")
    print(f"   mean TTFT {1000 * ttft:>5.0f} ms   mean ITL {1000 * itl:>4.0f} ms")


static = lesson_4.generate(model, crowd, block_size=16)
report("Static batches", static)

# %% [markdown]
# ## An engine that decides before every pass
#
# A static batch is chosen once, and then runs for dozens of passes. The Orca paper (Yu et al., OSDI
# 2022) proposed to choose afresh before *every* pass instead. Then a finished answer leaves at
# once, and a newcomer joins at once. Orca called this *iteration-level scheduling*, and today it is
# known as **continuous batching**.
#
# The scheduler keeps two queues. **Waiting** sequences hold no blocks, and stand in order of
# arrival. **Running** sequences hold blocks, and are listed from the oldest to the youngest. Before
# each pass, the scheduler may move sequences between the two, and then it writes the plan. It has a
# **token budget**, which is the most tokens that one pass may hold.

# %%
learn.show(diagrams.scheduler(), "5_scheduler")

# %% [markdown]
# The scheduler needs no notion of prefill or decode. It looks only at a sequence's **pending**
# tokens, those that are known but not yet computed. Every situation in this course is just a
# different pair of counts:
#
# | Situation | Known | Computed | Pending |
# |---|--:|--:|--:|
# | a new prompt | 40 | 0 | 40 |
# | the same prompt, after a pass that had room for only 25 | 40 | 25 | 15 |
# | decoding | 41 | 40 | 1 |
# | after losing its blocks, 15 tokens into the answer | 55 | 0 | 55 |
#
# Here is the engine. Each `step` asks a **policy** for a plan, runs the pass, and frees whatever
# has finished. So a **step** is one pass, with the work before and after it. The policy is the
# scheduler's rules, as one function, so that we can try several.


# %% tags=["engine"]
def pending(sequence: Sequence) -> int:
    """How many of its tokens are known, but not yet computed."""
    return len(sequence.token_ids) - sequence.num_computed


class Engine:
    def __init__(
        self,
        model: Decoder,
        cache: PagedCache,
        memory: Memory,
        policy: Callable,  # (running, waiting, memory, budget) -> Plan
        budget: int,
        kernel: Callable = paged_attention,
    ) -> None:
        self.model, self.cache, self.memory = model, cache, memory
        self.policy, self.budget, self.kernel = policy, budget, kernel
        self.running: list[Sequence] = []
        self.waiting: deque[Sequence] = deque()  # a list that is quick at both ends
        self.longest: dict[Sequence, int] = {}  # the length at which each unfinished one must stop
        self.preempted: list[Sequence] = []  # those that lost their blocks in the last step

    def add(self, prompt: list[int], max_new_tokens: int) -> Sequence:
        if not prompt or max_new_tokens < 1:
            raise ValueError("A request needs a prompt, and must ask for at least one token.")
        # One that cannot fit even alone would wait for ever, and block the queue behind it.
        room = min(self.model.context, self.cache.num_blocks * self.cache.block_size)
        if len(prompt) + max_new_tokens > room:
            raise ValueError(f"A prompt and its answer must fit in {room} tokens.")
        sequence = Sequence(list(prompt))
        self.longest[sequence] = len(prompt) + max_new_tokens
        self.waiting.append(sequence)
        return sequence

    def step(self) -> Plan:
        was_running = list(self.running)
        plan = self.policy(self.running, self.waiting, self.memory, self.budget)
        self.preempted = [sequence for sequence in was_running if sequence not in self.running]
        for sequence in run_pass(self.model, self.cache, plan, self.kernel):
            has_ended = sequence.token_ids[-1] in self.model.end_tokens
            if has_ended or len(sequence.token_ids) == self.longest[sequence]:
                self.running.remove(sequence)
                self.memory.free(sequence)
                del self.longest[sequence]
        return plan


# %% [markdown]
# `serve` feeds our jobs to an engine as they arrive, and keeps the log for the pictures.


# %% tags=["build"]
def new_engine(
    model: Decoder, policy: Callable, budget: int, num_blocks: int, block_size: int
) -> Engine:
    cache = PagedCache(model, num_blocks, block_size)
    return Engine(model, cache, Memory(num_blocks, block_size), policy, budget)


def serve(engine: Engine, jobs: list[Job]) -> Run:
    run, sequences = Run(engine.model, jobs), {}
    while active := run.active():
        for request in (request for request in active if request not in sequences):
            sequences[request] = engine.add(jobs[request].prompt, jobs[request].max_new_tokens)
        request_of = {sequence: request for request, sequence in sequences.items()}
        fed = {request_of[sequence]: count for sequence, count in engine.step()}
        for request in fed:
            run.outputs[request] = sequences[request].token_ids[len(jobs[request].prompt) :]
        preempted = [request_of[sequence] for sequence in engine.preempted]
        lesson_3.log(run, fed, sequences, engine.cache.block_size, preempted=preempted)
    return run


# %% [markdown]
# ## First try: take turns
#
# There is a simpler way to let newcomers in, which needs no flat batch: give up on batches, and
# **interleave** the users, with one pass for each in turn, as we did in lesson 3. Nobody then waits
# for a whole answer to end.
#
# **Predict.** Compared with static batches, what happens to the TTFT, the ITL and the throughput?


# %% tags=["build"]
def take_turns(running: list[Sequence], waiting: deque[Sequence], memory: Memory, _: int) -> Plan:
    sequence = waiting.popleft() if waiting else running.pop(0)  # newcomers first
    running.append(sequence)
    if not memory.grow(sequence):
        raise MemoryError("The pool is full.")
    return [(sequence, pending(sequence))]


# %%
in_turns = serve(new_engine(model, take_turns, 64, num_blocks=64, block_size=16), crowd)
report("Static batches", static)
report("Taking turns", in_turns)

# %% [markdown]
# Every answer starts at once. But then it crawls, since each token has to wait for everybody else's
# turn, and each pass reads all the weights for a single user. We want both things: to start at
# once, and to share the pass.
#
# ## Part 1: `admit`
#
# To **admit** a sequence is to move it from the front of `waiting` to the end of `running`. There
# are two conditions.
#
# **The pass must have room for some of its tokens.** The running sequences come first, so add up
# their pending tokens. If that is less than the budget, there is room. The newcomer's *whole*
# prompt need not fit, because the next part will cut it to size.
#
# **The pool must have blocks for its prompt.** `memory.grow(sequence)` takes them and returns True,
# or takes nothing and returns False. We set nothing aside for the answer. That is what lets many
# users fit, and part 3 deals with the consequence.
#
# Keep admitting until one of the conditions fails. Never skip a sequence that does not fit in
# favour of a smaller one behind it: first come, first served.
#
# For example, the budget is 8, and two running sequences have 1 pending token each. Three prompts
# of 4, 5 and 3 tokens are waiting, and memory is plentiful. The count is 2, so the first is
# admitted. Now the count is 6, which is still less than 8, so the second is admitted too. Now it is
# 11, and the third must wait.
#
# <details><summary>Hint 1</summary>
#
# `waiting[0]` looks at the front of the queue, and `waiting.popleft()` removes it. Change both
# queues in place, since the engine holds on to them.
#
# </details>
#
# <details><summary>Hint 2</summary>
#
# Test the budget *before* you call `memory.grow`. A successful `grow` takes blocks, and a sequence
# that stays in `waiting` must hold none.
#
# </details>


# %% tags=["part"]
def admit(running: list[Sequence], waiting: deque[Sequence], memory: Memory, budget: int) -> None:
    """Move sequences from the front of `waiting` to the end of `running`, with their blocks.

    Stop when the running sequences have `budget` pending tokens or more, or when the one at the
    front cannot get its blocks.

    >>> running, waiting = [], deque(Sequence([0] * length) for length in (6, 5, 3))
    >>> admit(running, waiting, Memory(num_blocks=99, block_size=4), budget=8)
    >>> [pending(sequence) for sequence in running], len(waiting)
    ([6, 5], 1)
    """
    tokens = sum(pending(sequence) for sequence in running)
    while waiting and tokens < budget:
        if not memory.grow(waiting[0]):
            return
        running.append(waiting.popleft())
        tokens += pending(running[-1])


# %% [markdown]
# ## Part 2: `chunk`
#
# Why have a budget at all? A decode pass is memory-bound and short. But a prompt of several hundred
# tokens makes its pass compute-bound and long, and everybody in that pass waits for it. Their text
# freezes whenever someone else sends a long prompt.
#
# So a sequence computes no more than what is left of the budget, and continues in the next pass.
# The piece that it computes is a **chunk**, and the method is **chunked prefill**. It needs nothing
# new from the rest of the engine. `num_computed` already says where to go on, and `run_pass`
# chooses a token only when a sequence has nothing pending.
#
# Hand the budget out from the oldest sequence to the youngest. The older ones are decoding and need
# one token each, so they are never held up, and the newcomer gets the rest. With a budget of 8, and
# pending counts of 1, 1, 4 and 5, the chunks are 1, 1, 4 and 2.
#
# <details><summary>Hint 1</summary>
#
# Keep track of how much of the budget is left. Each chunk is the smaller of that and the sequence's
# pending tokens.
#
# </details>
#
# <details><summary>Hint 2</summary>
#
# Return a list of `(sequence, count)` tuples. Do not change `num_computed`: `run_pass` does that,
# after the tokens have really been computed.
#
# </details>


# %% tags=["part"]
def chunk(running: list[Sequence], budget: int) -> Plan:
    """Share the budget among the running sequences, in order. Each has something pending.

    A sequence for which nothing is left does not appear in the plan.

    >>> running = [Sequence([0] * 7, num_computed=6), Sequence([0] * 20), Sequence([0] * 3)]
    >>> [count for _, count in chunk(running, budget=8)]
    [1, 7]
    """
    plan = []
    for sequence in running:
        count = min(pending(sequence), budget)
        if count > 0:
            plan.append((sequence, count))
        budget -= count
    return plan


# %% [markdown]
# ## Part 3: `grow_or_preempt`
#
# We admitted users with no room set aside for their answers. So sooner or later, a running sequence
# needs a block, and none is free. If everyone just waited, nobody would ever finish and free
# anything.
#
# Somebody has to give way. To **preempt** a sequence is to take all its blocks, and send it back to
# the queue. It keeps its `token_ids`, so nothing is lost but time. When it is admitted again, its
# prompt and its answer so far are computed like one long prompt, and it goes on from there.
#
# The **victim** is always the *youngest* running sequence, which is the last in the list. It has
# usually done the least work. More importantly, this means that the oldest is never preempted for
# anyone else's sake, so it is certain to finish. Then the second oldest becomes the oldest, and so
# in the end everybody finishes. The victim goes to the *front* of `waiting`, since it arrived
# before everyone who is there.
#
# Go through the running sequences from the oldest, and `grow` each. While that fails, preempt the
# youngest, and try again. Say that A, B and C are running, and no block is free:
#
# - If A needs a block, C is preempted, and A takes one of C's blocks. Then it is B's turn. C's turn
#   never comes, as it is no longer running.
# - If only C needs a block, then C is itself the youngest. It is preempted, and must not try again
#   in this pass.
#
# <details><summary>Hint 1</summary>
#
# The list gets shorter while you go through it. An index, with `while index < len(running)`, copes
# with that.
#
# </details>
#
# <details><summary>Hint 2</summary>
#
# At each trip round that loop, either the sequence at `index` grows, and you move on, or you
# preempt the last one, and stay where you are.
#
# </details>
#
# <details><summary>Hint 3</summary>
#
# To preempt: `running.pop()`, then `memory.free(victim)`, then `waiting.appendleft(victim)`.
#
# </details>


# %% tags=["part"]
def grow_or_preempt(running: list[Sequence], waiting: deque[Sequence], memory: Memory) -> None:
    """Give each running sequence its blocks, oldest first, preempting the youngest as needed.

    Both need a second block here, and there are only three:

    >>> memory, old, young = Memory(3, block_size=2), Sequence([1, 2]), Sequence([3, 4])
    >>> memory.grow(old), memory.grow(young)
    (True, True)
    >>> old.token_ids, young.token_ids = [1, 2, 5], [3, 4, 6]
    >>> running, waiting = [old, young], deque()
    >>> grow_or_preempt(running, waiting, memory)
    >>> running == [old], waiting[0] is young, len(old.block_table), len(young.block_table)
    (True, True, 2, 0)
    """
    index = 0
    while index < len(running):
        if memory.grow(running[index]):
            index += 1
        else:
            victim = running.pop()
            memory.free(victim)
            waiting.appendleft(victim)


# %% [markdown]
# ## The whole scheduler
#
# The order matters. Those who are already running get their blocks first, and newcomers get only
# what is left.


# %% tags=["engine"]
def schedule(
    running: list[Sequence], waiting: deque[Sequence], memory: Memory, budget: int
) -> Plan:
    grow_or_preempt(running, waiting, memory)
    admit(running, waiting, memory, budget)
    return chunk(running, budget)


# %% tags=["build"]
def generate(
    model: Decoder, jobs: list[Job], budget: int = 64, num_blocks: int = 64, block_size: int = 4
) -> Run:
    return serve(new_engine(model, schedule, budget, num_blocks, block_size), jobs)


# %%
continuous = generate(model, crowd, block_size=16)
learn.check_parity(continuous, brief=True)
runs = {"Static batches": static, "Taking turns": in_turns, "Continuous batching": continuous}
for name, run in runs.items():
    report(name, run)
learn.show(pictures.timelines(runs), "5_policies")

# %% [markdown]
# Continuous batching starts each answer in the very next pass, as taking turns does, and it needs
# the fewest passes. Passes are not equally long, since a fuller one takes somewhat longer, so
# compare the printed figures as well as the widths.
#
# ## What the budget is for
#
# Three users are decoding when a fourth sends a long prompt. We run this twice: with a budget so
# large that the prompt goes in whole, and with a budget of 32.
#
# **Predict.** What does the small budget do to the longest gap between A's tokens? And to D's time
# to first token?

# %%
essay = "The river rose in the night, and by morning the lower fields were under water. " * 21
mixed = model.jobs(["Cats are", "Hello,", "In 1969,", essay], [18, 18, 18, 2], [0, 0, 0, 3])
runs = {f"Budget {budget}": generate(model, mixed, budget, block_size=16) for budget in (512, 32)}
print(f"D's prompt has {len(mixed[3].prompt)} tokens.")
for name, run in runs.items():
    gap = max(b - a for a, b in pairwise(run.token_times(0)))
    print(
        f"{name:<11} A's longest gap: {1000 * gap:>4.0f} ms.  D's TTFT: {1000 * run.token_times(3)[0]:>4.0f} ms."
    )
learn.check_parity(run, brief=True)
learn.show(pictures.token_times(runs), "5_stall")

# %% [markdown]
# With the large budget, three users' text freezes for the whole of D's prefill. With the small one,
# their tokens keep coming, a little more slowly. D pays for it: its prompt is spread over many
# passes, each of which reads all the weights again, so its first token comes later.
#
# So the budget trades one user's TTFT against everybody else's ITL. On a GPU, engines use a few
# thousand tokens.
#
# ## Under pressure
#
# Now three requests, in a pool that is only a little larger than the largest of them needs alone.
#
# **Predict.** Somebody will be preempted. Will that change the answer?

# %%
three = model.jobs(["The capital of France is", "Hello,", "Cats are"], max_new_tokens=[10, 12, 9])
tight = max(len(job.prompt) + job.max_new_tokens for job in three) // 4 + 3
squeezed = generate(model, three, budget=12, num_blocks=tight)
learn.check_parity(squeezed)
preemptions = sum(len(step.details["preempted"]) for step in squeezed.steps)
fed = sum(sum(step.fed.values()) for step in squeezed.steps)
once = sum(len(job.prompt) + len(out) - 1 for job, out in zip(three, squeezed.outputs, strict=True))
print(
    f"\nPreemptions: {preemptions}. Of the {fed} tokens fed, {fed - once} were computed a second time."
)
learn.show(pictures.timelines({f"A pool of {tight} blocks": squeezed}), "5_preemption")

# %% [markdown]
# It does not, because the same tokens give the same keys and values. When a victim returns, its
# prompt and its answer so far are computed again as one prompt, in chunks if the budget is short.
# The numbers in the picture count those tokens. Computing them together takes far fewer passes than
# writing them did.
#
# ## In the finished engine
#
# Here is the finished minipaged engine, with the pool and `grow` from lesson 3, `flatten` and the
# kernel from lesson 4, and this lesson's scheduler, all in place of its own. We record the run.
# Step through it with the buttons or the arrow keys. (A script saves the player as a page in
# `figures/`. Open that in a browser.) A still picture of one step comes first, for viewers that do
# not run scripts.

# %%
from minipaged.trace import record

parts = {"allocator": lesson_3.BlockPool, "grow": lesson_3.grow, "flatten": lesson_4.flatten}
parts |= {"kernel": paged_attention, "policy": schedule}
sizes = {"block_size": 4, "num_blocks": tight, "max_model_len": 4 * tight}
llm = learn.engine_with(model, **parts, **sizes, max_num_batched_tokens=12)
with record(llm) as trace:
    learn.check_parity(learn.run_engine(llm, model, three), brief=True)
print(f"Calls: {dict(llm.calls)}. Preemptions: {llm.engine.stats().preemptions}.")
print(
    course.credit(
        "BlockPool", "grow", "flatten", "walk_table", "absorb", "admit", "chunk", "grow_or_preempt"
    )
)
learn.show(trace, "5_trace")

# %% [markdown]
# The engine's own scheduler has the same three rules, under the same names. `self.blocks` is our
# `memory`, and a list of `Chunk`s is our plan. It also limits the number of sequences in a pass: it
# has so many *seats*, and `seated` lists those who have one.
#
# It skips `admit` after a preemption. Ours admits nobody then either, because the victim is at the
# front of the queue and does not fit. Pass over the second `if`: it is for beam search, which
# lesson 6 introduces.

# %%
scheduler = "minipaged.engine.scheduler:Scheduler"
learn.show_source(f"{scheduler}.schedule")
learn.show_source(f"{scheduler}.grow_or_preempt")

# %% [markdown]
# That is all that one user's list of prompts needs. But a server has many users, and one of them
# may bring a thousand prompts. So once two are there together, the engine changes to a subclass,
# `FairScheduler`, which takes their sequences in turn and gives each user a share of the budget.
#
# ## The ladder
#
# Here is every stage so far, on the same ten requests, some of which arrive late. The last rung is
# the finished engine with its own compiled kernels, which take half a minute to compile the first
# time.
#
# **Predict.** Which stages buy memory, and which buy speed?

# %%
ladder = learn.climb_ladder(model, course=course)
print(ladder)
learn.show(pictures.ladder(ladder), "5_ladder")

# %% [markdown]
# Two rungs need a word. Padded batches look good on memory, but only because we count their cache
# as it grows; a real server would have to reserve a context for every row, as in lesson 1. And
# "interleaved, unpaged" is taking turns on Transformers' own cache, with room reserved for a guess
# at each answer's length.
#
# Block tables buy memory with no reserve at all, and no speed by themselves. Speed comes from
# sharing each reading of the weights among more tokens. Padded batches do some of that, and spend
# part of the gain on PAD. The flat batch wastes no row, and the scheduler keeps it full. Rungs that
# are close can swap places from run to run.
#
# The last rung schedules exactly as we do, so why is it so far ahead? Lesson 1 showed that a decode
# pass cannot be quicker than reading the weights, and that PyTorch's passes take well over that.
# Its matrix routines are made for large matrices, and are slow for a handful of rows. The engine
# stores the weights in the order in which its own routine reads them, so that a small batch runs
# close to the speed of memory. And its table walk is compiled, where ours runs in Python. In lesson
# 9 you will measure both, and write such a routine.
#
# ## Bug hunt
#
# Someone notices that our `admit` can leave memory idle: when a long prompt at the front does not
# fit, short ones behind it wait too. So they let the short ones go ahead. Throughput rises, and the
# average TTFT falls. But a few users complain that the server never answers them. Look at B. What
# is wrong?


# %%
def let_small_ones_pass(
    running: list[Sequence], waiting: deque[Sequence], memory: Memory, budget: int
) -> Plan:
    grow_or_preempt(running, waiting, memory)
    for sequence in list(waiting):
        if memory.grow(sequence):
            waiting.remove(sequence)
            running.append(sequence)
    return chunk(running, budget)


stream = [Job([100 + n] * 2, max_new_tokens=3, arrival=2 * n) for n in range(10)]
stream.insert(1, Job([100] * 26, max_new_tokens=2, arrival=1))  # B needs the whole pool
for name, policy in {"In order": schedule, "Small ones pass": let_small_ones_pass}.items():
    run = serve(new_engine(model, policy, 64, num_blocks=7, block_size=4), stream)
    print(f"{name}: B waits {run.first_token_delay(1)} passes for its first token.")

# %% [markdown]
# <details><summary>Answer</summary>
#
# B needs many blocks to be free at the same moment. But each time some are freed, a small request
# takes them. B waits for as long as small requests keep arriving, which on a busy server is for
# ever. This is called *starvation*. Stopping at the first sequence that does not fit leaves some
# memory idle for a short while, and that is how the free blocks add up to what B needs.
#
# </details>
#
# ## Exercise
#
# To get the solutions, run `minipaged lessons DIR --solutions`.


# %% tags=["exercise"]
def count_victims(blocks_held: list[int], num_free: int, needed: int) -> int:
    """How many sequences must be preempted for `needed` blocks to be free in all. It may be none.

    blocks_held: one entry for each running sequence, from the oldest to the youngest.
    Preempting all of them would always be enough.
    """
    raise NotImplementedError


learn.check(count_victims)

# %% [markdown]
# ## In vLLM
#
# | Here | In vLLM 0.35 | Where |
# |---|---|---|
# | `Engine.step` | `EngineCore.step` | `vllm/v1/engine/core.py` |
# | `schedule`, `running`, `waiting` | the same names, in `Scheduler` | `vllm/v1/core/sched/scheduler.py` |
# | the plan | `SchedulerOutput.num_scheduled_tokens` | `vllm/v1/core/sched/output.py` |
# | the budget | `max_num_batched_tokens` | `vllm/config/scheduler.py` |
#
# ## Questions
#
# **1.** The budget is 100. Ten sequences are decoding, and a prompt of 400 tokens arrives. In which
# pass does it get its first token? How many tokens does each of the others get meanwhile?
#
# <details><summary>Answer</summary>
#
# Each pass has 90 tokens left for it, so it needs 5 passes, and the fifth gives its first token.
# The others get one token in every pass, so 5 each.
#
# </details>
#
# **2.** Users say that answers start quickly, but freeze now and then. Which measure is bad, and
# which way should the budget go? What will get worse?
#
# <details><summary>Answer</summary>
#
# The inter-token latency, in the passes that hold somebody's long prompt. A smaller budget shortens
# those passes. Long prompts then take more passes, so their time to first token grows, and
# throughput falls a little.
#
# </details>
#
# **3.** Why is the victim the youngest sequence? What could happen if it were the oldest?
#
# <details><summary>Answer</summary>
#
# With the youngest as the victim, the oldest always makes progress, so every request finishes in
# the end. If it were the oldest, we would throw away the most work each time. And a victim that
# returned and grew could be chosen again and again, so a long answer might take very long to
# finish.
#
# </details>
#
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
#
# ## Your engine
#
# You now have everything that a serving engine needs. In the workbook, the last cell writes your
# parts, and the code around them, into a small package called `my_engine`. It does not use
# minipaged. It runs SmolLM2 with lesson 0's code, paged and continuously batched. From the
# workbook's folder:
#
# ```sh
# python -m my_engine "The capital of France is" "Once upon a time,"
# ```
#
# Where you have not yet written a part, the reference stands in, and both the file and the program
# say so. From now on, the last cell of any lesson brings the package up to date.
