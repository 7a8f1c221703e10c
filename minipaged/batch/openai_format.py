"""OpenAI's batch format. A line holds an HTTP request, which the server's code reads."""

from collections.abc import Callable
from functools import partial
from typing import Any

from minipaged import checks
from minipaged.batch.openai_entries import record
from minipaged.batch.questions import QuestionReader
from minipaged.engine.choices import Request
from minipaged.outputs import RequestOutput
from minipaged.sampling.structured import with_response_format
from minipaged.serve import protocol
from minipaged.serve.errors import ApiError
from minipaged.serve.intake import Intake
from minipaged.serve.responses_input import ResponseRequest

Json = dict[str, Any]


class OpenAIFormat:
    def __init__(self, questions: QuestionReader, model: str) -> None:
        self.questions = questions
        intake = Intake(questions.validator, [model], None)
        self.routes: dict[str, tuple[type[protocol.Body], Callable[[Any], Any]]] = {
            "/v1/chat/completions": (protocol.Chat, intake.chat),
            "/v1/completions": (protocol.Completion, intake.completion),
            "/v1/responses": (ResponseRequest, intake.response),
        }

    def read(self, line: Json, own_body: Json) -> tuple[list[Request], Callable[..., Json]]:
        if unknown := line.keys() - {"custom_id", "method", "url", "body"}:
            raise ValueError(f"{min(unknown)[:80]!r} is not part of OpenAI's batch format.")
        if (custom_id := line.get("custom_id")) is None:
            raise ValueError("It has a body, but no custom_id.")
        checks.one_of("method", line.get("method") or "POST", ["POST"])
        checks.one_of("url", line.get("url"), self.routes)
        body = self.questions.settings(own_body)
        checks.one_of("In a batch, stream", body.get("stream", False), [False])
        body.pop("model", None)  # `check_openai_entries` has seen it
        kind, handle = self.routes[line["url"]]
        if kind is protocol.Completion:  # for a chat, the server's default is ours too
            constraint = with_response_format(
                body.get("response_format"), body.get("structured_outputs")
            )
            body.setdefault("max_tokens", self.questions.default_length(constraint is not None))
        if kind is ResponseRequest and "max_tokens" in body and "max_tokens" not in own_body:
            body.setdefault("max_output_tokens", body.pop("max_tokens"))
        try:
            answers = handle(kind.from_fields(body))
        except ApiError as error:
            raise ValueError(error.message) from None
        return answers.requests, partial(_describe, custom_id, answers)


def _describe(custom_id: Any, answers: Any, results: dict[str, RequestOutput]) -> Json:
    answers.results = results
    return record(custom_id, answers.whole())
