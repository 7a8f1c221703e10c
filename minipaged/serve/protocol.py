"""Request fields. One that we cannot honour gets a 400 that names it."""

from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic_core
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from minipaged.serve import limits
from minipaged.serve.errors import ApiError
from minipaged.serve.record import loggable

# Labels, hints, and fields that matter only beside others which a route lacks.
IGNORED_FIELDS = {
    "user",
    "metadata",
    "client_metadata",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "prompt_cache_options",
    "cache_control",
    "request_id",
    "store",  # of a completion: it asks OpenAI to keep a copy for its dashboard
    "prediction",  # of the answer: it can only make it faster
    "verbosity",
    "max_tool_calls",  # it counts calls to built-in tools, and there are none
    "parallel_tool_calls",
    "include_obfuscation",
    "service_tier",
    "parsed",  # the official client adds it to a message
}
# Features that a route lacks, and the values that leave each switched off.
NO_OP_VALUES: dict[str, list[Any]] = {
    "tools": [[]],
    "functions": [[]],
    "tool_choice": ["none", "auto"],
    "function_call": ["none", "auto"],
    "annotations": [[]],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "reasoning_effort": ["none"],
    "background": [False],
    "echo": [False],
    "priority": [0],
    "suffix": [""],
    "best_of": [1],
    # Defaults that vllm-router adds on the way.
    "no_stop_trim": [False],
    "return_hidden_states": [False],
    "separate_reasoning": [True, False],
    "include_reasoning": [True, False],
    "stream_reasoning": [True, False],
}
# One meaning, in the words of the routes, llama.cpp, Ollama, Transformers and older APIs.
SYNONYMS = [
    ["max_tokens", "max_output_tokens", "max_completion_tokens"],
    ["max_tokens", "max_output_tokens", "max_new_tokens", "n_predict", "num_predict"],
    ["repetition_penalty", "repeat_penalty"],
    ["logprobs", "n_probs"],
    ["messages", "input", "prompt"],
    ["n", "n_cmpl", "num_return_sequences"],
    ["stop", "stop_sequences"],
    ["structured_outputs", "grammar", "json_schema"],
    ["structured_outputs", "guided_choice", "guided_grammar", "guided_json", "guided_regex"],
    ["response_format", "text"],
    ["reasoning_effort", "reasoning", "enable_thinking", "think", "thinking"],
    ["tools", "functions"],
    ["tool_choice", "function_call"],
    ["truncate_prompt_tokens", "truncation"],
    ["previous_response_id", "conversation"],
]
ADVICE = {"cache_prompt": "Prompts are cached unasked, and cache_salt says who shares them."}
# A client sends an assistant's message back with keys of its own. Only these would change a prompt.
UNSUPPORTED_IN_A_REPLAY = {"audio", "function_call", "images", "partial", "prefix"}

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Salt = Annotated[str, Field(min_length=1, max_length=limits.SALT_LENGTH)]
TokenIds = Annotated[list[int], Field(fail_fast=True)]
Stop = Annotated[str, Field(max_length=limits.STOP_LENGTH)]
BadWord = Annotated[str, Field(max_length=limits.BAD_WORD_LENGTH)]
TopLogprobs = Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS)]


def _is_no_op(name: str, value: Any) -> bool:
    return name in IGNORED_FIELDS or value in NO_OP_VALUES.get(name, ())


def read_json(body: bytes) -> Any:
    try:  # this parser also refuses lone surrogates, and nesting deeper than 200
        return pydantic_core.from_json(body.removeprefix(b"\xef\xbb\xbf"))
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from None


class Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _drop_no_op_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            raise ValueError("must be a JSON object")
        return {
            name: [value] if name == "stop" and isinstance(value, str) else value
            for name, value in fields.items()
            if value is not None and (name in cls.model_fields or not _is_no_op(name, value))
        }

    @classmethod
    def from_fields(cls, fields: Any) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            first = error.errors(include_input=False, include_url=False)[0]
        name = ".".join(map(str, first["loc"]))[:200]
        is_unknown = first["type"] == "extra_forbidden"
        problem = (
            " is not supported" if is_unknown else f": {first['msg'].removeprefix('Value error, ')}"
        )
        code = "unsupported_parameter" if is_unknown else None
        advice = cls._advice(name) if is_unknown else ""
        message = f"{name or 'The body'}{problem}. {advice}".rstrip()
        refusal = ApiError(400, message, name or None, code)
        refusal.cause = f"{loggable(name or 'body')}{problem}."
        raise refusal

    @classmethod
    def _advice(cls, unknown: str) -> str:
        synonyms = (name for names in SYNONYMS if unknown in names for name in names)
        ours = next((name for name in synonyms if name in cls.model_fields), None)
        return f"Use {ours}." if ours else ADVICE.get(unknown, "")

    def may_hold_grammar(self) -> bool:
        return False

    def may_recall_text(self) -> bool:
        """Then its prompt may be long, however short the body is."""
        return False


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Any = ""
    name: str | None = None
    tool_calls: Any = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _drop_clients_own_keys(cls, fields: Any) -> Any:
        """A message that has its text under another key, or misspells a field, is still refused."""
        is_replayed = isinstance(fields, dict) and fields.get("role") == "assistant"
        if not is_replayed or not fields.keys() & {"content", "tool_calls", "refusal"}:
            return fields
        ours = {name.replace("_", "") for name in cls.model_fields}
        return {
            name: value
            for name, value in fields.items()
            if name.replace("_", "").lower() in ours or (name in UNSUPPORTED_IN_A_REPLAY and value)
        }

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        if self.refusal and self.role != "assistant":
            raise ValueError('only the role "assistant" has a refusal')
        if self.role == "tool" and self.tool_call_id is None:
            raise ValueError('the role "tool" needs a tool_call_id')
        return self


class Conversation(Body):
    messages: list[Message] = Field(min_length=1, max_length=limits.MESSAGES, fail_fast=True)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    tools: Any = None
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None

    def may_hold_grammar(self) -> bool:
        return bool(self.tools)


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Sampling(Body):
    """Fields of `SamplingParams`, which checks their ranges. None takes the model's default."""

    n: int | None = Field(None, ge=1, le=limits.N)
    seed: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    min_tokens: int | None = None
    stop: list[Stop] | None = Field(None, max_length=limits.STOP_STRINGS)
    stop_token_ids: TokenIds | None = Field(None, max_length=limits.LISTED_TOKENS)
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    structured_outputs: dict[str, Any] | None = None
    allowed_token_ids: TokenIds | None = None
    bad_words: list[BadWord] | None = Field(None, max_length=limits.BAD_WORDS)

    def may_hold_grammar(self) -> bool:
        return super().may_hold_grammar() or self.structured_outputs is not None


class Generation(Sampling):
    PROMPT_FIELD: ClassVar[str] = "prompt"

    model: str | None = None
    request_id: str | None = None
    add_special_tokens: bool = True
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    truncation_side: Literal["left", "right"] = "left"  # the side that is cut off
    cache_salt: Salt | None = None
    user: Any = None
    safety_identifier: Any = None
    prompt_logprobs: TopLogprobs | None = None
    max_tokens: int | None = None
    logit_bias: dict[str, float] = Field({}, max_length=limits.LISTED_TOKENS)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    response_format: Any = None

    @field_validator("truncate_prompt_tokens")
    @classmethod
    def _keep_something(cls, count: int) -> int:
        if count == 0:
            raise ValueError("must be at least 1, or -1 for as many as fit")
        return count

    @field_validator("max_tokens", "max_completion_tokens", check_fields=False)
    @classmethod
    def _refuse_negative_length(cls, count: int) -> int:
        if count < 0:  # to llama.cpp, -1 is no limit
            raise ValueError(
                "must not be negative. For no limit, leave max_tokens out of a chat, or set it to "
                "the model's max_model_len"
            )
        return count

    def may_hold_grammar(self) -> bool:
        return super().may_hold_grammar() or self.response_format not in (None, {"type": "text"})


class Completion(Generation):
    prompt: Any
    echo: bool = False
    logprobs: TopLogprobs | None = None
    best_of: int | None = None


class Chat(Generation, Conversation):
    PROMPT_FIELD: ClassVar[str] = "messages"

    add_special_tokens: bool = False  # the template has written them
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    include_reasoning: bool = True


class Tokenize(Conversation):
    model: str | None = None
    messages: list[Message] = Field([], max_length=limits.MESSAGES, fail_fast=True)
    prompt: str | None = None
    add_special_tokens: bool = True


class Detokenize(Body):
    model: str | None = None
    tokens: TokenIds
