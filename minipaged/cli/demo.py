"""`minipaged demo`: several answers growing side by side, and what they cost."""

import time
from typing import Any

from rich.live import Live
from rich.table import Table
from rich.text import Text

from minipaged.cli.console import printable
from minipaged.cli.options import FORMATS, Model, engine_flags
from minipaged.cli.verify import PROMPTS, check_parity
from minipaged.config import DEFAULT_MODEL
from minipaged.outputs import EngineStats, RequestOutput
from minipaged.sampling.params import SamplingParams

QUESTIONS = [
    "What is virtual memory? Answer in one sentence.",
    "Give me three tips for learning Python.",
    "Write a short poem about the sea.",
    "What is the capital of Japan?",
]
MAX_TOKENS = 64


@engine_flags(*FORMATS, "seed")  # it checks parity, which is promised for float32 alone
def demo(model: Model = DEFAULT_MODEL, *, engine: dict[str, Any]) -> None:
    """Stream a few prompts together, then show speed, memory and parity."""
    from minipaged.api.llm import LLM
    from minipaged.text.turn_writer import chat_prompt
    from minipaged_kernels.machine import peak_memory

    llm = LLM(model, dtype="float32", **engine)
    tokenizer = llm.get_tokenizer()
    params = SamplingParams(temperature=0, max_tokens=MAX_TOKENS)
    texts = QUESTIONS if tokenizer.chat_template else PROMPTS
    for text in texts:
        conversation = [{"role": "user", "content": text}]
        prompt = chat_prompt(tokenizer, conversation) if tokenizer.chat_template else text
        llm.engine.add_request(text, prompt, params)

    results: dict[str, RequestOutput] = {}
    seconds = 0.0
    with Live(auto_refresh=False) as live:
        while llm.engine.has_unfinished_requests():
            start = time.perf_counter()
            results |= {result.request_id: result for result in llm.engine.step()}
            seconds += time.perf_counter() - start
            live.update(_table(texts, results, llm.engine.stats()), refresh=True)

    stats = llm.engine.stats()
    tokens = sum(len(result.outputs[0].token_ids) for result in results.values())
    print(f"\nSpeed:  {tokens} new tokens in {seconds:.1f} s, {tokens / seconds:.0f} tokens/s.")
    print(
        f"Memory: at most {stats.peak_used_blocks} blocks of {stats.block_size} tokens "
        f"({stats.peak_used_blocks * stats.bytes_per_block / 1e6:.0f} MB) held K/V; "
        f"the whole process peaked at {peak_memory() / 1e6:,.0f} MB.",
        flush=True,
    )
    check_parity(llm, list(results.values()), model, engine, list_matches=False)


def _table(texts: list[str], results: dict[str, RequestOutput], stats: EngineStats) -> Table:
    caption = f"{stats.running} running, {stats.waiting} waiting, {stats.used_blocks} blocks in use"
    table = Table(expand=True, show_lines=True, caption=caption if stats.running else None)
    table.add_column("Prompt", ratio=1, overflow="fold")
    table.add_column("Answer", ratio=3, overflow="fold")
    for text in texts:
        answer = results[text].outputs[0].text if text in results else ""
        table.add_row(Text(text), Text(printable(" ".join(answer.split()))))
    return table
