"""`minipaged generate --input --output`."""

import dataclasses
import logging
import sys
from contextlib import closing
from pathlib import Path

from minipaged.api.llm import LLM
from minipaged.batch.fingerprint import ModelFiles
from minipaged.batch.framing import Framing
from minipaged.batch.identity import Flags, Identity
from minipaged.batch.jobs import JobReader
from minipaged.batch.prompts import PromptFile
from minipaged.batch.questions import FREE_TEXT_TOKENS, QuestionReader
from minipaged.batch.results import ResultFile, first_record
from minipaged.batch.run import run_batch
from minipaged.cli.speculation import open_description

logger = logging.getLogger("minipaged")


def generate_file(prompts: PromptFile, output: Path, framing: Framing, flags: Flags) -> bool:
    """Returns whether every entry has a result."""
    first = first_record(output)
    description = open_description(flags.model, flags.engine)
    files = ModelFiles(description, flags.engine.get("tokenizer"))
    last_change, models_date = files.last_change(), 0.0
    if is_format_1 := first.get("format") == 1:  # a job ends as it began: chats had this limit too
        sampling = {"max_tokens": FREE_TEXT_TOKENS} | flags.sampling
        flags = dataclasses.replace(flags, sampling=sampling)
        identity = Identity.in_format_1(flags, has_options="options" in first)
        is_pinned = files.commit and files.commit == flags.engine.get("revision")
        models_date = 0.0 if is_pinned else last_change  # format 1 has no fingerprint
    else:
        identity = Identity.of(flags, files.fingerprint(), files.commit)

    with closing(ResultFile(output, prompts, identity, models_date)) as results:
        if is_format_1 and not identity.marks:
            logger.warning(f"{output} is from a release that did not record --dtype or --format.")
        num_before = sum(results.is_done)
        if num_before < prompts.count:
            with LLM(description, **flags.engine) as llm:
                if files.last_change() != last_change:
                    raise ValueError(f"{flags.model} changed while it was loaded. Run again.")
                questions = QuestionReader(llm.engine.validator, flags.sampling, framing)
                reader = JobReader(questions, flags.model, prompts.kind == "text")
                run_batch(llm.engine, prompts, results, reader)
    results.require_intact()
    _summarise(prompts, output, sum(results.is_done), num_before)
    return sum(results.is_done) == prompts.count


def _summarise(prompts: PromptFile, output: Path, num_done: int, num_before: int) -> None:
    earlier = f", {num_before:,} of them from an earlier run" if num_before else ""
    print(f"{output} holds {num_done:,} results{earlier}.")
    if prompts.text.has_changed():
        news = f"{prompts.path} changed during the run."
        print(f"{news} The results are for the file as it was at the start.", file=sys.stderr)
    if num_failed := prompts.count - num_done:
        advice = "Mend them in place, or raise the limit, and run again."
        print(f"Bad {prompts.entry}s: {num_failed:,}. {advice}", file=sys.stderr)
