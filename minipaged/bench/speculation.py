"""One user's whole requests on real text, with speculation and without, and on other servers."""

import random
import statistics
import time
from dataclasses import dataclass, field
from typing import Any

from rich.table import Table

from minipaged.api.llm import LLM
from minipaged.bench.real_text import is_loop
from minipaged.bench.url import Server
from minipaged.bench.workloads import Job
from minipaged.sampling.params import SamplingParams
from minipaged.text.turn_writer import chat_prompt

MAX_TOKENS = 192
OURS, PLAIN = "minipaged", "no speculation"


@dataclass(frozen=True)
class Reply:
    tokens: int
    seconds: float
    token_ids: list[int] = field(default_factory=list)  # a server reports none of these three
    draft_tokens: int = 0
    accepted_tokens: int = 0


@dataclass(frozen=True)
class TextResult:
    requests: int
    loops: int  # answers that were left out
    prompt_tokens: int
    output_tokens: int
    same_answers: int  # with speculation and without
    draft_tokens: int  # in the first round
    accepted_tokens: int
    tokens_per_second: dict[str, list[float]]  # of each system, in each round

    def speedup_over(self, system: str) -> float:
        rounds = zip(self.tokens_per_second[OURS], self.tokens_per_second[system], strict=True)
        return statistics.median(ours / theirs for ours, theirs in rounds)


class Comparison:
    """The systems take turns at each request, so that a drift in the machine's speed hits all."""

    def __init__(
        self,
        model: str,
        options: dict[str, Any],
        urls: dict[str, str],
        temperature: float,
        seed: int,
    ) -> None:
        self.servers = {name: Server(url) for name, url in urls.items()}
        speculation = options.get("speculative_config") or {"method": "ngram"}
        self.llms = {
            OURS: LLM(model, **options | {"speculative_config": speculation}),
            PLAIN: LLM(model, **options | {"speculative_config": None}),
        }
        self.sampling: dict[str, Any] = {"temperature": temperature, "seed": seed}

    def run(self, texts: list[str], repeats: int) -> TextResult:
        systems = [*self.llms, *self.servers]
        for system in systems:  # a warm-up
            self._ask(system, self._encode("Hello!"))
        prompts, decode = list(map(self._encode, texts)), self.llms[PLAIN].get_tokenizer().decode
        rounds = [
            [
                {name: self._ask(name, prompt) for name in random.sample(systems, len(systems))}
                for prompt in prompts
            ]
            for _ in range(repeats)
        ]
        first = rounds[0]
        kept = [i for i, each in enumerate(first) if not is_loop(decode(each[PLAIN].token_ids))]
        if not kept:
            raise ValueError("Every answer is a loop, so there is nothing to measure.")

        def speed(replies: list[Reply]) -> float:
            return sum(each.tokens for each in replies) / sum(each.seconds for each in replies)

        def is_unchanged(i: int) -> bool:
            return all(each[i][OURS].token_ids == each[i][PLAIN].token_ids for each in rounds)

        return TextResult(
            requests=len(kept),
            loops=len(texts) - len(kept),
            prompt_tokens=sum(len(prompts[i]) for i in kept),
            output_tokens=sum(first[i][OURS].tokens for i in kept),
            same_answers=sum(map(is_unchanged, kept)),
            draft_tokens=sum(first[i][OURS].draft_tokens for i in kept),
            accepted_tokens=sum(first[i][OURS].accepted_tokens for i in kept),
            tokens_per_second={
                name: [speed([each[i][name] for i in kept]) for each in rounds] for name in systems
            },
        )

    def _encode(self, text: str) -> list[int]:
        tokenizer = self.llms[OURS].get_tokenizer()
        if not tokenizer.chat_template:
            raise ValueError("The real-text workloads need a model with a chat template.")
        return chat_prompt(tokenizer, [{"role": "user", "content": text}])["prompt_token_ids"]

    def _ask(self, system: str, prompt: list[int]) -> Reply:
        start = time.perf_counter()
        if server := self.servers.get(system):  # its answer may differ from ours
            reply = server.stream(Job(prompt, MAX_TOKENS), ignore_eos=False, **self.sampling)
            if reply.status != 200:
                raise ValueError(f"{system} did not answer: {reply.text}")
            return Reply(reply.tokens, time.perf_counter() - start)
        llm, params = self.llms[system], SamplingParams(max_tokens=MAX_TOKENS, **self.sampling)
        llm.reset_prefix_cache()
        before = llm.engine.stats()
        (result,) = llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)
        seconds, after = time.perf_counter() - start, llm.engine.stats()
        drafted = after.draft_tokens - before.draft_tokens
        accepted = after.accepted_tokens - before.accepted_tokens
        token_ids = result.outputs[0].token_ids
        return Reply(len(token_ids), seconds, token_ids, drafted, accepted)


def text_table(name: str, result: TextResult) -> Table:
    caption = (
        f"{result.accepted_tokens:,} of {result.draft_tokens:,} draft tokens accepted. "
        f"{result.same_answers} of {result.requests} answers unchanged. "
        f"Loops left out: {result.loops}."
    )
    title = f"{name}: {result.prompt_tokens:,} tokens in, {result.output_tokens:,} out"
    table = Table("System", title=title, caption=caption)
    for heading in ("Tokens/s", "Ours / theirs"):
        table.add_column(heading, justify="right")
    for system, speeds in result.tokens_per_second.items():
        ratio = "" if system == OURS else f"{result.speedup_over(system):.2f}x"
        table.add_row(system, f"{statistics.median(speeds):,.1f}", ratio)
    return table
