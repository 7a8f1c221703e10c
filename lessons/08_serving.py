# %% [markdown]
# # Lesson 8: serving
#
# An engine answers whoever it is given. A service must also decide whom to take, tell the others
# no, and grow past one machine. We build those decisions around the finished engine.
#
# **On Colab, or away from the repository:** this notebook needs only minipaged and matplotlib. Put
# a copy of the repository in a folder `src`, and first run `%pip install "./src[serve]"
# matplotlib`.

# %% tags=["build"]
from collections.abc import Callable

import torch
from torch import Tensor

from minipaged import LLM, SamplingParams, learn
from minipaged.learn import Decoder, Job, Run, pictures

# %%
MODEL = learn.model_name("openai-community/gpt2")  # or any GPT-2 or Llama-family model
model = learn.load(MODEL)

# %% [markdown]
# ## What lesson 7 left
#
# Offer the simulated server more than it can do, for longer and longer.

# %%
from minipaged.learn.simulator import draw_arrivals, simulate

for count in (100, 200, 400):
    result = simulate(draw_arrivals("ShareGPT", count, rate=6))
    print(f"Simulated, {count} requests: {1000 * result.seconds_per_token:.0f} ms for each token.")

# %% [markdown]
# The wait has no limit, because the queue has none. It is kinder to refuse at once: a client that
# is told no can try elsewhere. In HTTP, that answer is the status **429**, Too Many Requests.
#
# ## A loop that streams, queues and refuses
#
# A **replica** is one engine with its own copy of the model. Ours has some **seats**, the requests
# that run together, and a queue of bounded length. After each step it **streams**: it hands every
# new token to its client at once, rather than the whole answer at the end.


# %% tags=["build"]
class Replica:
    def __init__(self, model: Decoder, seats: int, queue: int) -> None:
        options = {"device": "cpu", "skip_tokenizer_init": True, "max_model_len": 256}
        self.engine = LLM(model.hf, max_num_seqs=seats, **options).engine
        self.places = seats + queue
        self.clients: dict[str, Callable[[int], None]] = {}

    def submit(self, name: str, job: Job, on_token: Callable[[int], None]) -> bool:
        """False is our 429. It comes before any token, so the client has lost nothing."""
        if len(self.clients) >= self.places:
            return False
        params = SamplingParams(temperature=0, max_tokens=job.max_new_tokens)
        self.engine.add_request(name, {"prompt_token_ids": job.prompt}, params)
        self.clients[name] = on_token
        return True

    def step(self) -> list[str]:
        """Returns the names of those who got a token."""
        results = self.engine.step()
        for result in results:
            self.clients[result.request_id](result.outputs[0].token_ids[-1])
            if result.finished:
                del self.clients[result.request_id]
        return [result.request_id for result in results]


# %% [markdown]
# ## Two replicas
#
# Replicas share nothing, so adding them is the simplest way to grow. A **router** stands in front,
# and tries the least busy first. That one rule gives the whole flow: a free seat anywhere, else a
# place in a queue, else 429. Our clients then try again after the next step.


# %% tags=["build"]
def route(replicas: list[Replica], name: str, job: Job, on_token: Callable[[int], None]) -> bool:
    least_busy_first = sorted(replicas, key=lambda replica: len(replica.clients))
    return any(replica.submit(name, job, on_token) for replica in least_busy_first)


def generate(model: Decoder, jobs: list[Job], replicas: list[Replica]) -> Run:
    run, accepted = Run(model, jobs), set()
    while active := run.active():
        for request in sorted(set(active) - accepted):
            if route(replicas, str(request), jobs[request], run.outputs[request].append):
                accepted.add(request)
        # Real replicas would step at the same time. Ours take turns, and that counts as one pass.
        served = [int(name) for replica in replicas for name in replica.step()]
        run.log(dict.fromkeys(served, 1), refused=sorted(set(active) - accepted))
    return run


# %% [markdown]
# **Predict.** Seven users arrive together. A replica has two seats, and one place in its queue. How
# many are refused by one replica, and how many by two?

# %%
texts = ["The capital of France is", "Hello,", "Cats are", "In 1969,", "Rain is", "君達は", "Why"]
jobs = model.jobs(texts, max_new_tokens=[5, 9, 4, 7, 6, 6, 5])
replicas, runs = [Replica(model, seats=2, queue=1) for _ in range(2)], {}
for title, some in {"One replica": replicas[:1], "Two replicas": replicas}.items():
    run = runs[title] = generate(model, jobs, some)
    print(f"{title}: {len(run.steps[0].details['refused'])} refused, {len(run.steps)} passes.")
print()
learn.check_parity(run)
learn.show(pictures.timelines(runs), "8_replicas")

# %% [markdown]
# A real router has one more concern. Each replica has a prefix cache of its own, so a chat should
# go back to the replica that has its history, unless that one is much busier. We use an existing
# router for this, `vllm-router`; `docs/scaling.md` has the command.
#
# ## The real server, until it says no
#
# `minipaged serve` is your loop behind OpenAI's HTTP API. The engine runs on a thread of its own,
# so that a slow client delays nobody. Below, `admit` is its counterpart of `submit`. It also asks
# whether the pool has blocks for the prompt. vLLM's server is in `vllm/entrypoints/openai/`.

# %%
learn.show_source("minipaged.api.admission:AdmissionControl")

# %% [markdown]
# We start it here, with 4 seats and a queue of 4, and send larger and larger bursts over HTTP.
#
# **Predict.** What happens to the wait for a first token (its 99th percentile, p99), once bursts
# pass eight?

# %%
import random

from minipaged.bench.url import Server
from minipaged.bench.workloads import Job as HttpJob

del replicas, some
rng = random.Random(0)


def burst(users: int, prompt: int, answer: int) -> list[HttpJob]:
    return [HttpJob(rng.choices(range(256), k=prompt), answer) for _ in range(users)]


with learn.local_server(model, max_num_seqs=4, max_num_queued_reqs=4) as url:
    print(f"{'sent':>5}{'answered':>10}{'429':>5}{'p99 wait, ms':>18}")
    for users in (2, 4, 8, 16, 32):
        load = Server(url).load(burst(users, prompt=8, answer=16))
        print(
            f"{users:>5}{users - load.refused:>10}{load.refused:>5}{load.first_token_ms[1]:>18.0f}"
        )

# %% [markdown]
# It stops growing. The queue's length is a promise about waiting: choose it as the longest wait
# that you accept, times the requests that finish in a second.
#
# ## Capacity, planned and measured
#
# How many seats should there be? Memory gives a ceiling, and a division predicts it. This is the
# sum that `minipaged plan MODEL --memory 24GB` does from a model's config. Take a pool of 32
# blocks, and users with 36 tokens in and 24 out.

# %%
import math

BLOCKS, PROMPT, ANSWER = 32, 36, 24
blocks_each = math.ceil((PROMPT + ANSWER) / 16)  # a block holds 16 tokens
planned = BLOCKS // blocks_each
megabytes = BLOCKS * 16 * model.kv_bytes_per_token / 1e6
print(f"Planned: {megabytes:.0f} MB of K/V hold {planned} such users.")

# %% [markdown]
# Now we send one user fewer, that many, and one more, and watch the pool meanwhile. We read
# `/pool`, as the server's own live page does. To see that page, run `minipaged serve`, open the
# address that it prints, and press its burst button.

# %%
import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

held = {}
with learn.local_server(model, num_blocks=BLOCKS, max_model_len=128) as url:
    server = Server(url)
    for users in (planned - 1, planned, planned + 1):
        with ThreadPoolExecutor(1) as background:
            start, line = time.perf_counter(), held.setdefault(f"{users} users", {})
            loading = background.submit(server.load, burst(users, PROMPT, ANSWER))
            while not loading.done():
                line[time.perf_counter() - start] = json.loads(server.get("/pool"))["held"]
                time.sleep(0.05)
        preemptions = re.search(r"num_preemptions_total\S* (\d+)", server.get("/metrics"))[1]
        speed = loading.result().tokens_per_second / users
        print(f"Measured: {users} users, {preemptions} preempted, {speed:.0f} tokens/s each.")
learn.show(pictures.curves(f"Blocks held, of {BLOCKS}", "seconds", "blocks", held), "8_pool")

# %% [markdown]
# The plan holds: preemption begins with the first user too many. But memory is only one ceiling.
# Users share the arithmetic too, and on a CPU their speed falls below reading pace long before a
# pool of a few GB is full. Plan with both, and take the lower.
#
# ## A model split in two
#
# Replicas cannot help when the model itself does not fit on one device. **Tensor parallelism** cuts
# its matrices between several processes, the **ranks**. Half of each layer is its **MLP**: a matrix
# `up` that widens a token's vector, an activation, and a matrix `down` that narrows it again, `down
# @ relu(up @ x)`. Give each rank some rows of `up`, and the matching columns of `down`. Each can
# then go all the way alone, and the whole result is the sum of theirs. Adding up across ranks is
# called **all-reduce**.


# %% tags=["build"]
def split_mlp(x: Tensor, up: Tensor, down: Tensor, ranks: int) -> Tensor:
    """x [hidden]; up [inner, hidden]; down [hidden, inner]."""
    shares = zip(up.tensor_split(ranks, dim=0), down.tensor_split(ranks, dim=1), strict=True)
    partial_sums = [my_down @ torch.relu(my_up @ x) for my_up, my_down in shares]
    return sum(partial_sums)  # the all-reduce


# %%
x, up, down = torch.randn(8), torch.randn(32, 8), torch.randn(8, 32)
torch.testing.assert_close(split_mlp(x, up, down, ranks=2), down @ torch.relu(up @ x))
print("Two halves, added up, equal the whole MLP.")

# %% [markdown]
# Attention splits the same way, by heads, and query heads go where their KV head goes. A rank
# stores K/V only for its own heads, so it holds its part of *every* block. One block table then
# serves all ranks, and one scheduler, on rank 0. The engine does this in `minipaged/parallel/`, and
# vLLM in `vllm/model_executor/layers/linear.py`.
#
# **Predict.** With two ranks on this one machine, what happens to a block's size on each? And to
# the speed?

# %%
for ranks in range(1, 1 + min(2, model.shape.kv_heads)):
    options = {"device": "cpu", "skip_tokenizer_init": True, "max_model_len": 256}
    with LLM(MODEL, tensor_parallel_size=ranks, **options) as llm:
        split = learn.run_engine(llm, model, jobs[:3])
        kilobytes = llm.engine.stats().bytes_per_block / 1000
    print(f"{ranks} rank(s): {kilobytes:.0f} KB a block, {split.tokens_per_second:.0f} tokens/s.")
print()
learn.check_parity(split)

# %% [markdown]
# The tokens are the same, and each rank holds its share. It is no faster here: the same cores do
# the same arithmetic, and now wait for each other twice in every layer. Split a model because it
# does not fit. To serve more users, add replicas.
#
# ## Exercises
#
# Replace the `raise` with your answer. Solutions are in `lessons/solutions/`.


# %% tags=["exercise"]
def replicas_needed(users: int, speed: int, replica_speed: int, replica_users: int) -> int:
    """For `users` at once, who each want `speed` tokens a second.

    A replica makes `replica_speed` tokens a second in all, and has memory for `replica_users`.
    """
    raise NotImplementedError


learn.check(replicas_needed)


# %% tags=["exercise"]
def heads_per_rank(heads: int, kv_heads: int, ranks: int) -> list[int]:
    """How many query heads each rank computes.

    A KV head is stored on one rank only. If they do not divide evenly, earlier ranks get more.
    """
    raise NotImplementedError


learn.check(heads_per_rank)

# %% [markdown]
# ## What is still wasted

# %%
weights = sum(parameter.numel() for parameter in model.hf.parameters())
print(f"For each new token, a lone user makes the engine read {weights / 1e6:.0f} million weights.")

# %% [markdown]
# That reading is what remains. Larger engines attack it with fewer bits for each weight
# (*quantisation*), and by checking several guessed tokens in one pass (*speculative decoding*).
# Both stand on what you have built: a pool, block tables, a kernel that reads through them, and a
# scheduler.
#
# You are ready to read a whole engine. `docs/architecture.md` follows one request through ours.
# Then open vLLM at `vllm/v1/core/sched/scheduler.py`; you will know the names.
