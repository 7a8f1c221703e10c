"""HTTP errors, in OpenAI's format."""

import re
from typing import Any

from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from minipaged.api.admission import QueueFullError
from minipaged.api.serving_engine import EngineStoppedError
from minipaged.checks import summarise
from minipaged.sampling.sampler import NoTokenAllowedError
from minipaged.serve.record import loggable, record_of

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
CONTEXT_EXCEEDED = "context_length_exceeded"
LONGEST_MESSAGE = 1000  # it may quote the client
_QUOTED = re.compile(r"""(?<!\w)(['"])((?:\\.|(?!\1).)*)\1?""", re.DOTALL)
# In the library's messages, what follows these is the client's value, or a third party's words.
_BEFORE_A_VALUE = re.compile(r", not |(?<!['\]]): ")


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        self.status, self.message, self.param, self.code = status, message, param, code
        # For the log, which gets no quoted text but names.
        self.cause = _QUOTED.sub(lambda m: m[1] + loggable(m[2]) + m[1], message[:LONGEST_MESSAGE])

    @classmethod
    def from_bad_input(cls, error: Exception) -> "ApiError":
        """Its message may quote a prompt, so the log gets only the opening words."""
        refusal = cls(400, str(error))
        refusal.cause = _BEFORE_A_VALUE.split(refusal.cause)[0].strip()
        return refusal

    @classmethod
    def from_exception(cls, error: Exception) -> "ApiError":
        match error:
            case ApiError():
                return error
            case NoTokenAllowedError():
                return cls.from_bad_input(error)
            case QueueFullError():
                return cls(429, str(error), code="queue_full")
            case EngineStoppedError():
                return cls(503, str(error))
        failure = cls(500, f"The server failed with {type(error).__name__}.")
        failure.cause = f"{type(error).__name__}: {summarise(error)}"
        return failure

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        message = self.message[:LONGEST_MESSAGE].encode(errors="replace").decode()
        details = {"type": _TYPES.get(self.status, kind), "param": self.param, "code": self.code}
        return {"error": {"message": message, **details}}

    def response(self) -> JSONResponse:
        return _ErrorResponse(self)


class _ErrorResponse(JSONResponse):
    def __init__(self, error: ApiError) -> None:
        super().__init__(error.body(), error.status, _HEADERS.get(error.status))
        self.error = error

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record_of(scope).error = self.error
        await super().__call__(scope, receive, send)


def answer_failed(reason: str) -> ApiError:
    failure = ApiError(400, reason, code="answer_failed")
    failure.cause = "The answer failed its constraint."  # the reason quotes the answer
    return failure


def context_length_exceeded(max_length: int, problem: str, param: str) -> ApiError:
    """Clients such as LangChain and LiteLLM look for these phrases, and some for the code."""
    limit = f"This model's maximum context length is {max_length} tokens"
    message = f"{limit}, so the prompt is too long. {problem}"
    return ApiError(400, message, param, CONTEXT_EXCEEDED)
