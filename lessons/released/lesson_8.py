"""What `learn.lesson(8)` gives to notebooks of the first release. Do not change it."""

from collections.abc import Callable

import torch
from torch import Tensor

from minipaged import LLM, SamplingParams
from minipaged.learn import Decoder, Job, Run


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


def split_mlp(x: Tensor, up: Tensor, down: Tensor, ranks: int) -> Tensor:
    """x [hidden]; up [inner, hidden]; down [hidden, inner]."""
    shares = zip(up.tensor_split(ranks, dim=0), down.tensor_split(ranks, dim=1), strict=True)
    partial_sums = [my_down @ torch.relu(my_up @ x) for my_up, my_down in shares]
    return sum(partial_sums)  # the all-reduce
