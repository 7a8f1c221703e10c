"""One user's whole requests on real text, with speculation and without, and on other servers."""

import random
import statistics
import time
from dataclasses import dataclass
from typing import Any

from rich.table import Table

from minipaged.api.llm import LLM
from minipaged.bench.real_text import is_loop
from minipaged.bench.url import Server
from minipaged.bench.workloads import Job
from minipaged.sampling.params import SamplingParams

MAX_TOKENS = 192
OURS, PLAIN = "minipaged", "no speculation"


@dataclass(frozen=True)
class TextResult:
    requests: int
    loops: int  # answers that were left out
    prompt_tokens: int
    output_tokens: int
    same_answers: int  # with speculation and without
    draft_tokens: int  # in one round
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
        prompts = list(map(self._encode, texts))
        answers = [self._generate(PLAIN, prompt) for prompt in prompts]  # also a warm-up
        decode = self.llms[PLAIN].get_tokenizer().decode
        kept = [pair for pair in zip(prompts, answers, strict=True) if not is_loop(decode(pair[1]))]
        if not kept:
            raise ValueError("Every answer is a loop, so there is nothing to measure.")
        systems = [*self.llms, *self.servers]
        for system in systems:
            ask = self._ask_server if system in self.servers else self._generate
            ask(system, self._encode("Hello!"))

        before, differing = self.llms[OURS].engine.stats(), set()
        speeds: dict[str, list[float]] = {system: [] for system in systems}
        for _ in range(repeats):
            tokens, seconds = dict.fromkeys(systems, 0), dict.fromkeys(systems, 0.0)
            for number, (prompt, answer) in enumerate(kept):
                for system in random.sample(systems, len(systems)):
                    start = time.perf_counter()
                    if system in self.servers:
                        tokens[system] += self._ask_server(system, prompt)
                    else:
                        tokens[system] += len(ours := self._generate(system, prompt))
                        differing |= {number} if ours != answer else set()
                    seconds[system] += time.perf_counter() - start
            for system in systems:
                speeds[system].append(tokens[system] / seconds[system])
        after = self.llms[OURS].engine.stats()
        return TextResult(
            requests=len(kept),
            loops=len(texts) - len(kept),
            prompt_tokens=sum(len(prompt) for prompt, _ in kept),
            output_tokens=sum(len(answer) for _, answer in kept),
            same_answers=len(kept) - len(differing),
            draft_tokens=(after.draft_tokens - before.draft_tokens) // repeats,
            accepted_tokens=(after.accepted_tokens - before.accepted_tokens) // repeats,
            tokens_per_second=speeds,
        )

    def _encode(self, text: str) -> list[int]:
        tokenizer = self.llms[OURS].get_tokenizer()
        if not tokenizer.chat_template:
            raise ValueError("The real-text workloads need a model with a chat template.")
        messages = [{"role": "user", "content": text}]
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]

    def _generate(self, system: str, prompt: list[int]) -> list[int]:
        llm, params = self.llms[system], SamplingParams(max_tokens=MAX_TOKENS, **self.sampling)
        llm.reset_prefix_cache()
        (result,) = llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)
        return result.outputs[0].token_ids

    def _ask_server(self, system: str, prompt: list[int]) -> int:
        """How many tokens it wrote. Its answer may be another than ours."""
        job = Job(prompt, MAX_TOKENS)
        reply = self.servers[system].stream(job, ignore_eos=False, **self.sampling)
        if reply.status != 200:
            raise ValueError(f"{system} did not answer: {reply.text}")
        return reply.tokens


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
