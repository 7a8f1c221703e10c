"""Feeding the engine from a file, a window of lines at a time."""

import sys
from itertools import takewhile
from typing import Any

from tqdm import tqdm

from minipaged.api.chat import split_replies
from minipaged.batch.prompts import Line, PromptFile
from minipaged.batch.results import ResultFile
from minipaged.engine.engine import Engine
from minipaged.sampling.params import SamplingParams
from minipaged.text.reply_format import ReplyFormat

CACHED_TOKENS = 16_384  # enough to keep a common opening; the whole pool would fill with the rest


def run_batch(
    engine: Engine, prompts: PromptFile, results: ResultFile, defaults: SamplingParams
) -> int:
    """Answer the lines that have no result yet. Returns how many were bad."""
    scheduler = engine.scheduler
    scheduler.blocks.pool.enough_idle = CACHED_TOKENS // scheduler.blocks.block_size
    counted = takewhile(lambda line: line.number < len(results.is_done), prompts)  # it may grow
    to_do = (line for line in counted if not results.is_done[line.number])
    live: dict[str, tuple[Line, Any, ReplyFormat | None]] = {}
    bar = tqdm(total=results.num_prompts, initial=sum(results.is_done), unit="prompt", disable=None)
    num_bad = 0

    def report(line: Line, problem: object) -> None:
        nonlocal num_bad
        num_bad += 1
        bar.write(f"{prompts.path}, line {line.number}: {problem}", file=sys.stderr)
        bar.update()

    with bar:
        while True:
            while len(scheduler.waiting) < scheduler.max_num_seqs and (line := next(to_do, None)):
                try:
                    request, user_id, reply = prompts.make_request(line, engine.validator, defaults)
                except ValueError as error:
                    report(line, error)
                else:
                    engine.enqueue(request, call_id=prompts)  # the whole file is one call
                    live[request.request_id] = line, user_id, reply
            if not live:
                return num_bad
            for result in (result for result in engine.step() if result.finished):
                line, user_id, reply = live.pop(result.request_id)
                if errors := [o.stop_reason for o in result.outputs if o.finish_reason == "error"]:
                    report(line, errors[0])
                else:
                    if reply and not reply.is_plain:
                        result = split_replies(result, reply)
                    results.add(line, user_id, result)
                    bar.update()
