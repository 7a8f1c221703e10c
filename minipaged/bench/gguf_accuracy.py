"""How far we and llama.cpp are from a GGUF file's exact values, on the same text.

`python -m minipaged.bench.gguf_accuracy FILE URL`, with llama-server serving FILE at URL. Its
answers are the text. It reports only its likeliest tokens, so for both engines all the others count
as one token.
"""

import json
import urllib.request
from typing import NamedTuple

import torch
import typer
from torch import Tensor

from minipaged.api.llm import LLM
from minipaged.bench.real_text import OPEN_QUESTIONS
from minipaged.bench.url import SILENCE_SECONDS, open_url
from minipaged.sampling.params import SamplingParams

LIKELIEST = 100


class Answer(NamedTuple):
    prompt: list[int]
    token_ids: list[int]
    likeliest: Tensor  # [positions, LIKELIEST]
    logprobs: Tensor  # of those


def ask(url: str, prompt: list[int], max_tokens: int) -> Answer:
    body = {"prompt": prompt, "n_predict": max_tokens, "temperature": 0, "n_probs": LIKELIEST}
    request = urllib.request.Request(f"{url.rstrip('/')}/completion", json.dumps(body).encode())
    positions = json.load(open_url(request, SILENCE_SECONDS))["completion_probabilities"]
    ids, logprobs = (
        torch.tensor([[each[key] for each in position["top_logprobs"]] for position in positions])
        for key in ("id", "logprob")
    )
    return Answer(prompt, [position["id"] for position in positions], ids, logprobs.double())


def logprobs_along(llm: LLM, answer: Answer) -> Tensor:
    """Ours, when we are made to give the same answer."""
    seen: list[Tensor] = []

    def force(input_ids: Tensor, scores: Tensor) -> Tensor:
        seen.append(scores[0].double().log_softmax(0))
        forced = torch.full_like(scores, -torch.inf)
        forced[0, answer.token_ids[len(seen) - 1]] = 0
        return forced

    length = len(answer.token_ids)
    params = SamplingParams(max_tokens=length, ignore_eos=True, logits_processors=[force])
    llm.generate({"prompt_token_ids": answer.prompt}, params, use_tqdm=False)
    return torch.stack(seen).gather(1, answer.likeliest)


def mean_kl(exact: Tensor, rounded: Tensor) -> float:
    # llama.cpp's probabilities are float32, so a smaller remainder would be only their rounding.
    p, q = (
        torch.cat([each.exp(), (1 - each.exp().sum(1, keepdim=True)).clamp(min=1e-5)], dim=1)
        for each in (exact, rounded)
    )
    return float((torch.xlogy(p, p) - torch.xlogy(p, q)).sum(1).mean())


def main(file: str, url: str, max_tokens: int = 48) -> None:
    with LLM(file) as llm:
        chats = [[{"role": "user", "content": question}] for question in OPEN_QUESTIONS]
        results = llm.chat(chats, SamplingParams(max_tokens=1), use_tqdm=False)
        answers = [ask(url, result.prompt_token_ids, max_tokens) for result in results]
        ours = torch.cat([logprobs_along(llm, answer) for answer in answers])
    with LLM(file, dtype="float32") as llm:
        exact = torch.cat([logprobs_along(llm, answer) for answer in answers])
    theirs = torch.cat([answer.logprobs for answer in answers])
    print(f"Mean KL divergence from the file's exact values, over {len(exact):,} positions:")
    for name, logprobs in {"minipaged": ours, "llama.cpp": theirs}.items():
        print(f"  {name}  {mean_kl(exact, logprobs):.6f}")


if __name__ == "__main__":
    typer.run(main)
