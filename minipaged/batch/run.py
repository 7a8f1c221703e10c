"""Feeding the engine from a file, a window of lines at a time."""

import sys

from tqdm import tqdm

from minipaged.batch.endings import Failure, find_failure, was_cut_off_by_the_run
from minipaged.batch.jobs import Job, JobReader
from minipaged.batch.lines import Line
from minipaged.batch.prompts import PromptFile
from minipaged.batch.results import ResultFile
from minipaged.engine.engine import Engine
from minipaged.outputs import RequestOutput

CACHED_TOKENS = 16_384  # enough to keep a common opening; the whole pool would fill with the rest


def run_batch(engine: Engine, prompts: PromptFile, results: ResultFile, reader: JobReader) -> None:
    """Answer the lines that have no result yet, and report those that get none."""
    engine.limit_prefix_cache(CACHED_TOKENS)
    window = engine.scheduler.max_num_seqs  # of waiting sequences: enough to fill any step
    to_do = (line for line in prompts if not results.is_done[line.number])
    # By request id: its line, that line's job, and the results that the job has so far.
    live: dict[str, tuple[Line, Job, dict[str, RequestOutput]]] = {}
    bar = tqdm(total=prompts.count, initial=sum(results.is_done), unit="prompt", disable=None)

    def report(line: Line, failure: Failure) -> None:
        where = f"{prompts.path}, {prompts.entry} {line.number}"
        bar.write(f"{where}: {failure.message}", file=sys.stderr)
        if record := reader.error_record(line, failure):
            results.add(line, record)
        bar.update()

    def start(line: Line) -> None:
        try:
            job = reader.read(line)
        except ValueError as error:
            return report(line, Failure("invalid_request", str(error)))
        live.update(dict.fromkeys((each.request_id for each in job.requests), (line, job, {})))
        for request in job.requests:
            request.final_only = True
            engine.enqueue(request, call_id=prompts)  # the whole file is one call

    def finish(result: RequestOutput) -> None:
        line, job, finished = live.pop(result.request_id)
        finished[result.request_id] = result
        if len(finished) < len(job.requests):
            return
        params = job.requests[0].params  # they all have the same
        for each in finished.values():
            if failure := find_failure(engine.validator, each, params, job.has_tools):
                return report(line, failure)
        was_cut_off = any(was_cut_off_by_the_run(each, job.own_limit) for each in finished.values())
        results.add(line, job.describe(finished), was_cut_off)
        bar.update()

    with bar:
        while True:
            while len(engine.scheduler.waiting) < window and (line := next(to_do, None)):
                start(line)
            if not live:
                return
            for result in engine.step():
                finish(result)
