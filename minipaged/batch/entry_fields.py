"""The fields that an entry in our own format may have, beside its `id`."""

import dataclasses

from minipaged.sampling.params import SamplingParams

PROMPT_FIELDS = ("prompt", "prompt_token_ids", "messages")
TOOL_FIELDS = {"tools": None, "tool_choice": None, "parallel_tool_calls": True}  # and defaults
SAMPLING_FIELDS = {field.name for field in dataclasses.fields(SamplingParams)} - {
    "logits_processors",
    "logprobs",
    "prompt_logprobs",
}
ALL_FIELDS = {*PROMPT_FIELDS, *TOOL_FIELDS, *SAMPLING_FIELDS, "response_format"}
