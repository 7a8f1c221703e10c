"""Feeding the engine from a file, a window of lines at a time."""

import sys
from itertools import takewhile

from tqdm import tqdm

from minipaged.batch.jobs import Job, JobReader
from minipaged.batch.lines import Line
from minipaged.batch.prompts import PromptFile
from minipaged.batch.results import ResultFile
from minipaged.engine.engine import Engine
from minipaged.outputs import RequestOutput

CACHED_TOKENS = 16_384  # enough to keep a common opening; the whole pool would fill with the rest


def run_batch(engine: Engine, prompts: PromptFile, results: ResultFile, reader: JobReader) -> int:
    """Answer the lines that have no result yet. Returns how many were bad."""
    engine.limit_prefix_cache(CACHED_TOKENS)
    window = engine.scheduler.max_num_seqs  # of waiting sequences: enough to fill any step
    counted = takewhile(lambda line: line.number < len(results.is_done), prompts)  # it may grow
    to_do = (line for line in counted if not results.is_done[line.number])
    # By request id: its line, that line's job, and the results that the job has so far.
    live: dict[str, tuple[Line, Job, dict[str, RequestOutput]]] = {}
    bar = tqdm(total=results.num_prompts, initial=sum(results.is_done), unit="prompt", disable=None)
    num_bad = 0

    def report(line: Line, problem: object) -> None:
        nonlocal num_bad
        num_bad += 1
        bar.write(f"{prompts.path}, {prompts.entry} {line.number}: {problem}", file=sys.stderr)
        bar.update()

    def start(line: Line) -> None:
        try:
            job = reader.read(line)
        except ValueError as error:
            return report(line, error)
        live.update(dict.fromkeys((each.request_id for each in job.requests), (line, job, {})))
        for request in job.requests:
            request.final_only = True
            engine.enqueue(request, call_id=prompts)  # the whole file is one call

    def finish(result: RequestOutput) -> None:
        line, job, finished = live.pop(result.request_id)
        finished[result.request_id] = result
        if len(finished) < len(job.requests):
            return
        outputs = [output for each in finished.values() for output in each.outputs]
        if errors := [output.stop_reason for output in outputs if output.finish_reason == "error"]:
            return report(line, errors[0])
        results.add(line, job.describe(finished))
        bar.update()

    with bar:
        while True:
            while len(engine.scheduler.waiting) < window and (line := next(to_do, None)):
                start(line)
            if not live:
                return num_bad
            for result in engine.step():
                finish(result)
