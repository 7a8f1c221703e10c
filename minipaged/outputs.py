"""What the engine hands out. Each record is a snapshot: later steps never change it."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int  # 1 for the most likely token
    decoded_token: str | None = None


Logprobs = dict[int, Logprob]  # at one position: the token there, and the most likely ones


@dataclass(frozen=True)
class FunctionCall:
    name: str
    arguments: str  # a JSON object


@dataclass(frozen=True)
class ToolCall:
    id: str
    function: FunctionCall
    type: str = "function"


@dataclass  # not frozen: one is made for every token, and that would take four times as long
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]  # with the end token, as in Transformers
    logprobs: list[Logprobs] | None
    cumulative_logprob: float | None
    finish_reason: str | None  # "stop", "length", "error" or "abort"; None while running
    stop_reason: int | str | None  # the stop token or string that matched, or the error
    # `LLM.chat` splits `text` into these three.
    content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[Logprobs | None] | None  # nothing predicts the first token
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int


@dataclass(frozen=True)
class BeamSearchSequence:
    tokens: list[int]  # the prompt's too, and any end token
    text: str  # of all of them
    cum_logprob: float  # of the new tokens, with no length penalty
    finish_reason: str  # "stop", "length" or "abort"


@dataclass(frozen=True)
class BeamSearchOutput:
    sequences: list[BeamSearchSequence]  # best first


@dataclass(frozen=True)
class EngineStats:
    num_blocks: int
    block_size: int
    bytes_per_block: int  # with a draft model, its K/V too
    used_blocks: int  # held by live requests; blocks that only the prefix cache keeps are free
    peak_used_blocks: int
    running: int  # sequences with blocks and a seat: each sample and each beam is one
    waiting: int  # all the others: queued, paused, or not yet forked
    preemptions: int
    prefix_hit_tokens: int
    swaps: int  # the preemptions that saved their K/V
    copies: int  # blocks copied on write
    draft_tokens: int = 0  # guesses that speculation put through the model
    accepted_tokens: int = 0  # those of them that became part of an answer
