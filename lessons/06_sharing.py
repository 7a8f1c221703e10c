# %% [markdown]
# # Lesson 6: sharing
#
# Paging pays twice. The first time was less waste. The second is that two block tables can point at
# the same block, so text that several sequences have in common is computed once and stored once.
#
# **On Colab, or away from the repository:** this notebook needs only minipaged and matplotlib. Put
# a copy of the repository in a folder `src`, and first run `%pip install ./src matplotlib`.

# %% tags=["build"]
from minipaged import learn
from minipaged.learn import Decoder, Job, Run, pictures

lesson_3, lesson_4, lesson_5 = learn.lesson(3), learn.lesson(4), learn.lesson(5)
Memory, PagedCache, Sequence = lesson_3.Memory, lesson_3.PagedCache, lesson_3.Sequence

# %%
MODEL = learn.model_name("openai-community/gpt2")  # or any GPT-2 or Llama-family model
model = learn.load(MODEL)

# %% [markdown]
# ## What lesson 5 left
#
# A user wants three answers to one prompt, to pick the best. Such answers are called **samples**.
# Normally each token is drawn at random. So that Hugging Face can check ours, we let them start
# with the three most likely tokens, and go on greedily.

# %%
import torch

prompt = model.jobs(["The best thing about living by the sea is"], 1)[0].prompt
prompt = prompt if len(prompt) % 4 else prompt[:-1]  # we want it to end in the middle of a block
first_tokens = model.hf(torch.tensor([prompt])).logits[0, -1].topk(3).indices.tolist()
samples = [Job([*prompt, token_id], max_new_tokens=5) for token_id in first_tokens]


def report(name: str, run: Run) -> None:
    fed = sum(sum(step.fed.values()) for step in run.steps)
    tables = [step.details["tables"].values() for step in run.steps if step.fed]
    most = max(len({block for _, table in each for block in table}) for each in tables)
    print(f"{name}: {fed} tokens computed, and at most {most} blocks of 4 held.")


report("Three separate requests", lesson_5.generate(model, samples))

# %% [markdown]
# The prompt was computed three times, and stored three times.
#
# ## Counting references
#
# If tables share a block, the first sequence to finish must not free it. So the pool keeps a
# **reference count** for each block: how many holders it has. The last one out frees it.


# %% tags=["build"]
class CountingPool(lesson_3.BlockPool):
    def __init__(self, num_blocks: int) -> None:
        super().__init__(num_blocks)
        self.counts = [0] * num_blocks

    def allocate(self) -> int:
        block = super().allocate()
        self.counts[block] = 1
        return block

    def share(self, block: int) -> None:
        self.counts[block] += 1

    def free(self, block: int) -> None:
        self.counts[block] -= 1
        if self.counts[block] == 0:
            super().free(block)


# %% [markdown]
# ## Fork
#
# To **fork** a sequence is to copy its block table, and none of its keys and values. We compute the
# prompt once, fork it for each sample, and decode the forks together.


# %% tags=["build"]
class ForkingMemory(Memory):
    def __init__(self, cache: PagedCache) -> None:
        _, num_blocks, self.block_size, _, _ = cache.keys.shape
        self.pool, self.cache = CountingPool(num_blocks), cache

    def fork(self, parent: Sequence, token_ids: list[int]) -> Sequence:
        """`token_ids` must begin with the parent's stored tokens."""
        for block in parent.block_table:
            self.pool.share(block)
        return Sequence(list(token_ids), parent.num_computed, list(parent.block_table))


def generate_forks(model: Decoder, jobs: list[Job], memory_class: type[ForkingMemory]) -> Run:
    """For jobs whose prompts differ in their last token alone."""
    run, cache = Run(model, jobs), PagedCache(model, num_blocks=64, block_size=4)
    memory, parent = memory_class(cache), Sequence(jobs[0].prompt[:-1])
    memory.grow(parent)
    lesson_4.step(model, cache, [(parent, len(parent.token_ids))], lesson_4.cpu_attention)
    forks = [memory.fork(parent, job.prompt) for job in jobs]
    lesson_3.log(run, {0: parent.num_computed}, forks, cache.block_size)
    memory.free(parent)

    while active := run.active():
        for request in active:
            if not memory.grow(forks[request]):
                raise MemoryError("The pool is full.")
        lesson_4.step(model, cache, [(forks[r], 1) for r in active], lesson_4.cpu_attention)
        for request in active:
            run.outputs[request].append(forks[request].token_ids[-1])
        lesson_3.log(run, dict.fromkeys(active, 1), forks, cache.block_size)
        for request in filter(run.is_done, active):
            memory.free(forks[request])
    return run


# %% [markdown]
# **Predict.** Here is the pool just after the fork. Each sample is about to store its own dashed
# token. Where will those three tokens go, and will the answers be right?

# %%
careless = generate_forks(model, samples, ForkingMemory)
learn.show(pictures.block_tables(careless, 0), "6_forked")
learn.check_parity(careless, must_match=False)

# %% [markdown]
# All three went to the same slot, and the last to write won. Full blocks are safe to share, because
# nobody writes to them again. The partly filled one is not.
#
# ## Copy-on-write
#
# Operating systems have the same problem after `fork()`, and the same cure, **copy-on-write**:
# before writing into a block that has other holders, take a copy of your own. The last holder need
# not, since by then the block is its alone.


# %% tags=["build"]
class CopyingMemory(ForkingMemory):
    def grow(self, sequence: Sequence) -> bool:
        table = sequence.block_table
        last, filled = divmod(sequence.num_computed, self.block_size)
        if filled and self.pool.counts[table[last]] > 1:
            if self.pool.num_free == 0:
                return False
            shared, own = table[last], self.pool.allocate()
            for tensor in (self.cache.keys, self.cache.values):  # [layers, blocks, ...]
                tensor[:, own] = tensor[:, shared]
            table[last] = own
            self.pool.free(shared)
        return super().grow(sequence)


# %%
forked = generate_forks(model, samples, CopyingMemory)
learn.show(pictures.block_tables(forked, 1), "6_copied")
learn.check_parity(forked)
report("\nForked", forked)

# %% [markdown]
# ## Sharing between strangers
#
# Different users often begin alike too: an application puts the same instructions before every
# question, and a chat sends its whole history again at each turn. A **prefix cache** remembers
# which block holds which tokens, so that a new prompt can start from them.
#
# Three rules keep it right.
#
# 1. A token's keys and values depend on every token before it. So a block is found by the whole
#    prefix that it ends, not by its own four tokens.
# 2. Only blocks that are full and computed go in. They never change again.
# 3. A prompt's last token is always computed, because we need its logits.
#
# Our cache is itself a holder, so its blocks outlive their sequence. When the pool runs short, it
# **evicts** them, oldest first. But it keeps a block while a longer prefix is built on it, since
# `look_up` stops at its first miss.


# %% tags=["build"]
class CachingMemory(CopyingMemory):
    def __init__(self, cache: PagedCache) -> None:
        super().__init__(cache)
        self.block_of: dict[tuple[int, ...], int] = {}  # by prefix, oldest first

    def prefixes(self, sequence: Sequence, length: int) -> list[tuple[int, ...]]:
        ends = range(self.block_size, length + 1, self.block_size)
        return [tuple(sequence.token_ids[:end]) for end in ends]

    def look_up(self, sequence: Sequence) -> None:
        for prefix in self.prefixes(sequence, len(sequence.token_ids) - 1):  # rule 3
            if prefix not in self.block_of:
                break
            self.pool.share(self.block_of[prefix])
            sequence.block_table.append(self.block_of[prefix])
            sequence.num_computed = len(prefix)

    def remember(self, sequence: Sequence) -> None:
        for logical, prefix in enumerate(self.prefixes(sequence, sequence.num_computed)):  # rule 2
            if prefix not in self.block_of:
                self.block_of[prefix] = sequence.block_table[logical]
                self.pool.share(self.block_of[prefix])

    def evict(self) -> bool:
        built_on = {prefix[: -self.block_size] for prefix in self.block_of}
        for prefix, block in self.block_of.items():
            if self.pool.counts[block] == 1 and prefix not in built_on:
                self.pool.free(self.block_of.pop(prefix))
                return True
        return False

    def grow(self, sequence: Sequence) -> bool:
        is_new = not sequence.block_table
        if is_new:
            self.look_up(sequence)
        self.remember(sequence)
        while not super().grow(sequence):
            if not self.evict():
                if is_new:
                    self.free(sequence)  # it goes on waiting, and must hold nothing
                return False
        return True


def generate(model: Decoder, jobs: list[Job], num_blocks: int = 128, block_size: int = 4) -> Run:
    cache = PagedCache(model, num_blocks, block_size)
    return lesson_5.serve(model, jobs, lesson_5.schedule, 512, CachingMemory(cache), cache)


# %% [markdown]
# Lesson 5's scheduler runs on it unchanged: a **hit** only raises `num_computed`. Three users send
# the same long instructions, each with a question of their own.
#
# **Predict.** What happens to the **time to first token** of the first user, and of the others?

# %%
PASSAGE = (
    "A library keeps its books on shelves, and a catalogue says where each one stands. Readers do "
    "not mind that two volumes of one novel are in different rooms, as long as the catalogue is "
    "right. When a shelf is full, the librarian opens another, and when a book is rarely asked "
    "for, it goes down to the cellar. Two readers who want the same map may look at it together, "
    "but one who wishes to draw on it must first have it copied. On busy days there is a queue at "
    "the door, and the porter lets people in as the seats come free. Nobody is asked how long they "
    "will stay, since nobody knows. In the evening the books are gathered from the tables, and the "
    "most popular are left on a trolley near the desk, because someone is sure to want them again "
    "in the morning, and the stairs are steep."
)
questions = [
    f"{PASSAGE} Question: {q}" for q in ("Who opens a shelf?", "Why a trolley?", "Who is next?")
]
users = model.jobs(questions, max_new_tokens=3, arrivals=[0, 3, 6])
cached = generate(model, users)
learn.check_parity(cached)
for name, run in {"No cache": lesson_5.generate(model, users, 512, 128), "Cache": cached}.items():
    firsts = [run.steps[job.arrival] for job in users]
    costs = [f"{sum(step.fed.values())} tokens in {1000 * step.seconds:.0f} ms" for step in firsts]
    print(f"{name + ':':<10}{', '.join(costs)}")

# %% [markdown]
# The first user pays in full. The others compute only their question, so their first token comes
# several times sooner. The longer the common part, the larger the gain.
#
# ## Beams, and your pool in the real engine
#
# Greedy decoding takes the best token at each step, which need not lead to the most likely answer.
# **Beam search** keeps the *k* most likely answers so far, the **beams**. At each step it tries
# every beam with every token, and keeps the best *k* of those. A beam with two good continuations
# forks; one with none is dropped, and its blocks are freed at once.
#
# That is fork and copy-on-write again, at every step. Here the real engine runs it on your
# `CountingPool`. Step through, and watch the beams share their past as well as the prompt.

# %%
from minipaged import LLM, BeamSearchParams, SamplingParams
from minipaged.parity import reference_beams
from minipaged.trace import record

llm = learn.engine_with(
    model, allocator=CountingPool, block_size=4, num_blocks=16, max_model_len=64
)
start = model.jobs(["My favourite food is a"], 1)[0].prompt
with record(llm) as trace:
    search = BeamSearchParams(beam_width=3, max_tokens=7)
    (result,) = llm.beam_search({"prompt_token_ids": start}, search)
assert [beam.tokens for beam in result.sequences] == reference_beams(model.hf, start, 3, 7)
for beam in result.sequences:
    print(f"same as Hugging Face: log-probability {beam.cum_logprob:.2f}, {beam.text!r}")
print(f"\nThe engine called your `share` {llm.calls['share']} times.")
learn.show(trace, "6_beams")

# %% [markdown]
# Here is the engine's block manager. It touches no tensor: a copy is a `Move`, which the runner
# carries out before the forward pass. Its cache takes no reference, so a cached block that nobody
# uses counts as free. To keep keys short, it gives each cached prefix a number, and finds a block
# by its own tokens and the number of the prefix before it. vLLM does that with a chain of hashes,
# in `vllm/v1/core/kv_cache_utils.py`. Today's vLLM shares only full blocks, through that cache, and
# so needs no copy-on-write; the paper's version had it.

# %%
learn.show_source("minipaged.memory.manager:BlockManager")

# %% [markdown]
# ## How much does it save?
#
# The PagedAttention paper (Kwon et al., arXiv 2309.06180) counts the blocks that sharing saves, as
# a share of those needed without it, for *k* = 2 to 6 samples or beams. It uses two data sets:
# Alpaca (on average 19 tokens in and 58 out) and ShareGPT (161 and 338). We count the same on the
# real engine, with blocks of 16: six requests with lengths drawn like Alpaca's, and one with
# ShareGPT's means. This takes about a minute.
#
# **Predict.** Which saves more, samples or beams?

# %%
from collections import Counter, defaultdict

from minipaged.engine.events import Stepped
from minipaged.learn.simulator import draw_arrivals

PAPER = {  # % saved with 2 and with 6
    ("Alpaca", "samples"): (6.1, 9.8),
    ("Alpaca", "beams"): (37.6, 55.2),
    ("ShareGPT", "samples"): (16.2, 30.5),
    ("ShareGPT", "beams"): (44.3, 66.3),
}
lengths = {"Alpaca": [a[1:] for a in draw_arrivals("Alpaca", 6, rate=1)], "ShareGPT": [(161, 338)]}
text = model.jobs([PASSAGE * 2], 1)[0].prompt
llm = LLM(model.hf, device="cpu", skip_tokenizer_init=True, enable_prefix_caching=False)
held, unshared = Counter(), Counter()  # blocks, summed over steps, by the number of sequences


def count_blocks(event: Stepped) -> None:
    tables = defaultdict(list)
    for chunk in event.chunks:
        tables[event.choices[chunk.sequence].request].append(chunk.sequence.block_table)
    for group in tables.values():
        held[len(group)] += len({block for table in group for block in table})
        unshared[len(group)] += sum(map(len, group))


llm.engine.listeners.append(count_blocks)
print(f"{'% of blocks saved':<20}{'k = 2':>9}{'k = 6':>9}{'paper: 2':>10}{'paper: 6':>10}")
for (data_set, kind), paper in PAPER.items():
    held.clear()
    unshared.clear()
    cases = [(k, *pair) for k in (2, 6) for pair in lengths[data_set]]
    prompts = [{"prompt_token_ids": text[:length]} for _, length, _ in cases]
    if kind == "samples":
        each = [SamplingParams(n=k, max_tokens=n, ignore_eos=True, seed=0) for k, _, n in cases]
        llm.generate(prompts, each, use_tqdm=False)
    else:
        each = [BeamSearchParams(beam_width=k, max_tokens=n, ignore_eos=True) for k, _, n in cases]
        llm.beam_search(prompts, each)
    ours = [100 * (1 - held[k] / unshared[k]) for k in (2, 6)]
    print(f"{data_set:<10}{kind:<10}{ours[0]:>9.1f}{ours[1]:>9.1f}{paper[0]:>10}{paper[1]:>10}")

# %% [markdown]
# Beams save more: samples share only the prompt, while beams mostly descend from one recent
# ancestor. With *k* sequences the ceiling is 1 − 1/*k*, which is 50% for two and 83% for six.
# Expect the paper's pattern rather than its digits. What samples save depends on the prompt's share
# of the text, and we have seven requests. What beams save depends on how soon rivals die out, which
# is up to the model.
#
# ## Exercises
#
# Replace the `raise` with your answer. Solutions are in `lessons/solutions/`.


# %% tags=["exercise"]
def blocks_held(prompt: int, answers: list[int], block_size: int) -> int:
    """The physical blocks that the samples of one prompt hold together.

    prompt: its length. answers: how many further tokens each sample has stored, at least 1.
    """
    raise NotImplementedError


learn.check(blocks_held)


# %% tags=["exercise"]
def cached_tokens(prompt: list[int], earlier: list[int], block_size: int) -> int:
    """How many of a prompt's tokens need no computing, if `earlier` was stored and cached."""
    raise NotImplementedError


learn.check(cached_tokens)

# %% [markdown]
# ## What is still wasted

# %%
crowd = model.jobs(["The capital of France is", "Hello,", "Cats are"], max_new_tokens=[10, 12, 9])
tight = max(len(job.prompt) + job.max_new_tokens for job in crowd) // 4 + 3
report("With room", generate(model, crowd))
report(f"In a pool of {tight}", generate(model, crowd, num_blocks=tight))

# %% [markdown]
# Sharing makes a pool go further, but a busy server still fills it, and then work is done twice.
# Lesson 7 asks whom to admit when memory is short, and what to do with those who are preempted.
