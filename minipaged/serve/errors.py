"""HTTP errors, in OpenAI's format."""

from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from minipaged.api.admission import QueueFullError
from minipaged.api.shared_engine import EngineStoppedError
from minipaged.sampling.sampler import NoTokenAllowedError

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
LONGEST_MESSAGE = 1000  # it may quote the client


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        self.status, self.message, self.param, self.code = status, message, param, code

    @classmethod
    def from_exception(cls, error: Exception) -> "ApiError":
        match error:
            case ApiError():
                return error
            case HTTPException():
                return cls(error.status_code, error.detail)
            case NoTokenAllowedError():
                return cls(400, str(error))
            case QueueFullError():
                return cls(429, str(error), code="queue_full")
            case EngineStoppedError():
                return cls(503, str(error))
        return cls(500, f"The server failed with {type(error).__name__}.")

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        message = self.message[:LONGEST_MESSAGE].encode(errors="replace").decode()
        details = {"type": _TYPES.get(self.status, kind), "param": self.param, "code": self.code}
        return {"error": {"message": message, **details}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, _HEADERS.get(self.status))
