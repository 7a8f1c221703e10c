"""Whether a finished request has an answer that can be used."""

from typing import NamedTuple

from minipaged.engine.validator import Validator
from minipaged.outputs import RequestOutput
from minipaged.sampling.params import SamplingParams


class Failure(NamedTuple):
    code: str  # for a record in OpenAI's format
    message: str


def find_failure(
    validator: Validator, result: RequestOutput, params: SamplingParams, has_tools: bool = False
) -> Failure | None:
    """Free text that is cut off is of use. Half of a schema's answer or of a tool call is not."""
    must_be_whole = has_tools or params.structured_outputs is not None
    for output in result.outputs:
        if output.finish_reason == "error":
            return Failure("generation_failed", str(output.stop_reason))
        if output.finish_reason != "length":
            continue
        count = len(output.token_ids)
        cut_off = f"The answer was cut off after {count:,} tokens"
        if count == params.max_tokens:
            if must_be_whole:
                return Failure("cut_off", f"{cut_off}. Raise --max-tokens, or the entry's own.")
        elif validator.max_length < validator.max_model_len:  # no limit that anybody asked for
            flag = f"--{validator.pool_option.replace('_', '-')}"
            return Failure("cut_off", f"{cut_off}, as the KV pool was full. Raise {flag}.")
        elif must_be_whole:
            advice = "Shorten the prompt, bound the answer, or raise --max-model-len."
            return Failure("cut_off", f"{cut_off}, as the context was full. {advice}")
    return None


def was_cut_off_by_the_run(result: RequestOutput, own_limit: int | None) -> bool:
    """By `--max-tokens` or `--max-model-len`, and not by the entry's own limit."""
    cut_off = [output for output in result.outputs if output.finish_reason == "length"]
    return any(len(output.token_ids) != own_limit for output in cut_off)
