"""OpenAI's batch format. A line holds an HTTP request, which the server's code reads."""

import logging
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any

from minipaged import checks
from minipaged.engine.choices import Request
from minipaged.engine.validator import Validator
from minipaged.outputs import RequestOutput
from minipaged.serve import protocol
from minipaged.serve.errors import ApiError
from minipaged.serve.intake import Intake
from minipaged.serve.responses_input import ResponseRequest

logger = logging.getLogger("minipaged")

Json = dict[str, Any]


class OpenAIFormat:
    def __init__(self, validator: Validator, model: str) -> None:
        intake = Intake(validator, [model], None)
        self.model, self.has_warned = model, False
        self.routes: dict[str, tuple[type[protocol.Body], Callable[[Any], Any]]] = {
            "/v1/chat/completions": (protocol.Chat, intake.chat),
            "/v1/completions": (protocol.Completion, intake.completion),
            "/v1/responses": (ResponseRequest, intake.response),
        }

    def read(self, line: Json, own_body: Json) -> tuple[list[Request], Callable[..., Json]]:
        """The line's body has the command's flags merged in, and `own_body` has not."""
        if unknown := line.keys() - {"custom_id", "method", "url", "body"}:
            raise ValueError(f"{min(unknown)[:80]!r} is not part of OpenAI's batch format.")
        if (custom_id := line.get("custom_id")) is None:
            raise ValueError("It has a body, but no custom_id.")
        checks.one_of("method", line.get("method") or "POST", ["POST"])
        checks.one_of("url", line.get("url"), self.routes)
        body = line["body"]
        checks.one_of("In a batch, stream", body.get("stream", False), [False])
        if (named := body.pop("model", self.model)) != self.model and not self.has_warned:
            logger.warning(
                f"The file asks for {str(named)[:80]!r}. {self.model!r} answers instead."
            )
            self.has_warned = True
        kind, handle = self.routes[line["url"]]
        if kind is ResponseRequest and "max_tokens" not in own_body:
            body.setdefault("max_output_tokens", body.pop("max_tokens"))
        try:
            answers = handle(kind.from_fields(body))
        except ApiError as error:
            raise ValueError(error.message) from None
        return answers.requests, partial(_describe, custom_id, answers)


def _describe(custom_id: Any, answers: Any, results: dict[str, RequestOutput]) -> Json:
    answers.results, name = results, uuid.uuid4().hex
    response = {"status_code": 200, "request_id": name, "body": answers.whole()}
    return {"id": f"batch_req_{name}", "custom_id": custom_id, "response": response, "error": None}
