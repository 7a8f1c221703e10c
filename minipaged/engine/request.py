"""What the engine needs from any request. `choices.py` and `beams.py` hold the two kinds."""

import time
from dataclasses import dataclass, field
from typing import Any

from minipaged.outputs import Logprobs, RequestOutput
from minipaged.sequence import Sequence
from minipaged.text.tokenizer import Tokenizer


@dataclass(eq=False, kw_only=True)
class BaseRequest:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    max_length: int  # of prompt and output together
    end_token_ids: frozenset[int]  # the model's own and the caller's stop tokens
    tokenizer: Tokenizer | None
    cache_salt: str | None = None
    final_only: bool = False  # `step` returns its output only once it has finished
    arrival_time: float = field(default_factory=time.monotonic)
    error: Exception | None = None
    branches: list[Any] = field(default_factory=list)
    # Only the first branch is queued. These fork from it once the prompt is computed.
    unforked: list[Any] = field(default_factory=list)
    just_finished: list["Branch"] = field(default_factory=list)  # and still holding blocks
    num_unfinished: int = 0

    @property
    def finished(self) -> bool:
        return self.num_unfinished == 0

    def finish_all(self, finish_reason: str, stop_reason: str | None = None) -> None:
        for branch in self.branches:
            if not branch.finish_reason:
                branch.finish(finish_reason, stop_reason)

    def after_step(self) -> dict["Branch", list["Branch"]]:
        """Called when branches have advanced. Returns the forks to make: parent -> children."""
        raise NotImplementedError

    def output(self) -> RequestOutput:
        raise NotImplementedError


class Branch:
    """One continuation of a prompt: a choice or a beam. The scheduler sees only its `sequence`."""

    def __init__(self, request: BaseRequest, token_ids: list[int]) -> None:
        self.request = request
        self.prompt_length = len(request.prompt_token_ids)
        self.sequence = Sequence(list(token_ids), cache_salt=request.cache_salt)
        self.finish_reason: str | None = None
        self.stop_reason: int | str | None = None
        request.num_unfinished += 1

    @property
    def num_generated(self) -> int:
        return len(self.sequence.token_ids) - self.prompt_length

    @property
    def token_ids(self) -> list[int]:
        return self.sequence.token_ids[self.prompt_length :]

    def finish(self, finish_reason: str, stop_reason: int | str | None = None) -> None:
        self.finish_reason, self.stop_reason = finish_reason, stop_reason
        self.request.just_finished.append(self)
        self.request.num_unfinished -= 1

    def row_at(self, position: int) -> Any:
        """What it wants from the logits at this position. Changes nothing."""
        raise NotImplementedError

    def commit(self, samples: list[Any]) -> None:
        raise NotImplementedError

    def commit_prompt_logprobs(self, entries: list[Logprobs]) -> None:
        raise NotImplementedError
