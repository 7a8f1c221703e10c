"""Answers on the terminal. Reasoning goes to standard error, so that a pipe gets only answers."""

import sys

from minipaged.api.chat import split_replies
from minipaged.api.llm import LLM
from minipaged.batch.endings import find_failure
from minipaged.batch.questions import Question
from minipaged.cli.console import printable
from minipaged.outputs import RequestOutput
from minipaged.text.reply_parser import parser_for


def stream_answer(llm: LLM, question: Question) -> str | None:
    """Prints it as it comes. Returns its content, or None if it failed."""
    engine, parser = llm.engine, parser_for(question.reply) if question.reply else None
    content, num_read, is_thinking = "", 0, False
    try:
        engine.add_request("terminal", question.prompt, question.params)
        print(printable(_echo(question)), end="")
        while engine.has_unfinished_requests():
            for result in engine.step():
                (output,) = result.outputs
                piece, num_read = output.text[num_read:], len(output.text)
                if parser:
                    delta = parser.feed(piece, output.finish_reason)
                    piece, is_thinking = delta.content, is_thinking or bool(delta.reasoning)
                    print(_for_stderr(delta.reasoning), end="", file=sys.stderr, flush=True)
                    if is_thinking and piece:
                        print(file=sys.stderr)
                        is_thinking = False
                print(printable(piece), end="", flush=True)
                content += piece
    finally:
        engine.abort_request("terminal")
    print()
    return content if _report_ending(llm, question, result, "") else None


def print_answers(llm: LLM, questions: list[Question]) -> bool:
    """Runs them together, and prints those that can be used. Returns whether all can."""
    prompts, params = [each.prompt for each in questions], [each.params for each in questions]
    results = llm.generate(prompts, params, use_tqdm=sys.stderr.isatty() and len(prompts) > 1)
    texts, are_usable = [], True
    for number, (question, result) in enumerate(zip(questions, results, strict=True), 1):
        if not _report_ending(llm, question, result, f"Prompt {number}: "):
            are_usable = False
        elif question.reply:
            for output in split_replies(result, question.reply).outputs:
                if output.reasoning:
                    print(_for_stderr(output.reasoning), file=sys.stderr)
                texts.append(output.content or "")
        else:
            texts += [_echo(question) + output.text for output in result.outputs]
    if texts:
        print(printable("\n\n".join(texts)))
    return are_usable


def _echo(question: Question) -> str:
    """A text that is continued is shown whole. An answer to a chat or a schema stands alone."""
    return "" if question.reply or question.params.structured_outputs else question.prompt["prompt"]


def _report_ending(llm: LLM, question: Question, result: RequestOutput, where: str) -> bool:
    if failure := find_failure(llm.engine.validator, result, question.params):
        print(f"{where}{failure.message}", file=sys.stderr)
    elif question.reply and any(output.finish_reason == "length" for output in result.outputs):
        print(f"{where}The answer was cut off by the length limit.", file=sys.stderr)
    return failure is None


def _for_stderr(text: str) -> str:
    """It may be a terminal even when standard output is none, so `printable` would not do."""
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text)
