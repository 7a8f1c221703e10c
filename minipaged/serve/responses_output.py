"""The engine's output in the format of `/v1/responses`: a list of items, and events that build it.

An unstreamed response is built by the same code as a stream, and its events are thrown away.
"""

import json
import time
import uuid
from collections.abc import Callable
from typing import Any

from minipaged.checks import explain_failure
from minipaged.engine.choices import Request
from minipaged.outputs import RequestOutput, ToolCall
from minipaged.serve.errors import ApiError
from minipaged.serve.responses_input import ResponseRequest
from minipaged.text.reply_format import ReplyFormat
from minipaged.text.reply_parser import parser_for
from minipaged.text.tokenizer import encode

Json = dict[str, Any]

# For each kind of text: its item, and the part of the item that holds the text.
_TEXT_ITEMS: dict[str, tuple[str, Json, Json]] = {
    "reasoning_text": ("rs", {"type": "reasoning", "summary": []}, {}),
    "output_text": ("msg", {"type": "message", "role": "assistant"}, {"annotations": []}),
}


class ResponseAnswer:
    """It has the interface of `Answers`."""

    is_slow_to_format = False

    def __init__(
        self,
        asked: ResponseRequest,
        request: Request,
        reply: ReplyFormat,
        model: str,
        keep: Callable[[Json], None] | None,
    ) -> None:
        """`keep` stores the response when it ends, before the client is told of that."""
        self.is_streamed, self.requests, self._keep = asked.stream, [request], keep
        self.id = f"resp_{uuid.uuid4().hex}"
        self.results: dict[str, RequestOutput] = {}
        self._parser, self._num_characters = parser_for(reply), 0
        self._shows_reasoning = asked.include_reasoning
        self._thought: list[str] = []  # in pieces; it is counted even if it is not shown
        self._calls: list[ToolCall] = []  # they come last, so that the text is one message
        self._items: list[Json] = []
        self._open_part: Json | None = None  # of the last item
        self._pieces: list[str] = []  # of that part's text, which is joined only once
        self._events: list[str] = []
        self._num_events = 0
        echoed = {
            "instructions",
            "max_output_tokens",
            "parallel_tool_calls",
            "previous_response_id",
            "text",
            "tool_choice",
            "tools",
            "truncation",
        }
        self._response = asked.model_dump(include=echoed) | {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": asked.model or model,
            "metadata": asked.metadata or {},
            "reasoning": {"effort": asked.effort},
            "store": keep is not None,
            "temperature": request.params.temperature,
            "top_p": request.params.top_p,
            "status": "in_progress",
            "output": self._items,
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }
        with explain_failure("A field that the response repeats is not valid JSON"):
            json.dumps(self._response, allow_nan=False)
        self._emit("created", response=self._response)
        self._emit("in_progress", response=self._response)

    def whole(self) -> Json:
        (result,) = self.results.values()
        self.events(result)
        return self._response

    def events(self, result: RequestOutput) -> bytes:
        (output,) = result.outputs
        delta = self._parser.feed(output.text[self._num_characters :], output.finish_reason)
        self._num_characters = len(output.text)
        self._thought.append(delta.reasoning)
        if self._shows_reasoning:
            self._add_text("reasoning_text", delta.reasoning)
        self._add_text("output_text", delta.content)
        self._calls = delta.tool_calls
        if result.finished:
            self._finish(result)
        return self._take_events()

    def last_events(self, error: ApiError | None) -> bytes:
        if error:
            code = "invalid_prompt" if error.status == 400 else "server_error"
            details = {"code": code, "message": error.body()["error"]["message"]}
            self._break_off("failed", details)
            self._emit("failed", response=self._response)
        return self._take_events()

    def abandon(self) -> None:
        """A client that stops a stream has seen its ids, and may refer to them in its next turn."""
        if self.is_streamed:
            self._break_off("cancelled", None)

    def _break_off(self, status: str, error: Json | None) -> None:
        if self._response["status"] == "in_progress":
            if self._open_part:  # with no events: on `done`, a client would parse the text
                self._open_part["text"] = "".join(self._pieces)
                self._items[-1]["status"] = "incomplete"
            self._end(status=status, error=error)

    def _end(self, **fields: Any) -> None:
        self._response |= fields
        if self._keep:
            self._keep(self._response)

    def _finish(self, result: RequestOutput) -> None:
        is_cut = result.outputs[0].finish_reason != "stop"
        status = "incomplete" if is_cut else "completed"
        if not self._items and not self._calls:
            self._open_text("output_text")
        self._close_text(status)
        for call in self._calls:
            self._add_call(call)
        details = {"reason": "max_output_tokens"} if is_cut else None
        self._end(status=status, usage=self._usage(result), incomplete_details=details)
        self._emit(status, response=self._response)

    def _add_text(self, kind: str, text: str) -> None:
        if text:
            if self._open_part is None or self._open_part["type"] != kind:
                self._close_text("completed")
                self._open_text(kind)
            self._pieces.append(text)
            self._emit_for_part(f"{kind}.delta", delta=text)

    def _open_text(self, kind: str) -> None:
        prefix, item, extras = _TEXT_ITEMS[kind]
        self._open_item(prefix, item | {"content": []})
        part = self._open_part = {"type": kind, "text": "", **extras}
        self._items[-1]["content"].append(part)
        self._emit_for_part("content_part.added", part=part)

    def _close_text(self, status: str) -> None:
        if part := self._open_part:
            part["text"], self._pieces = "".join(self._pieces), []
            self._emit_for_part(f"{part['type']}.done", text=part["text"])
            self._emit_for_part("content_part.done", part=part)
            self._close_item(status)
            self._open_part = None

    def _add_call(self, call: ToolCall) -> None:
        name, arguments = call.function.name, call.function.arguments
        fields = {"type": "function_call", "call_id": call.id, "name": name, "arguments": ""}
        self._open_item("fc", fields)
        self._items[-1]["arguments"] = arguments
        self._emit_for_item("function_call_arguments.delta", delta=arguments)
        self._emit_for_item("function_call_arguments.done", arguments=arguments, name=name)
        self._close_item("completed")

    def _open_item(self, prefix: str, fields: Json) -> None:
        item = {"id": f"{prefix}_{uuid.uuid4().hex}", **fields, "status": "in_progress"}
        self._items.append(item)
        self._emit("output_item.added", output_index=len(self._items) - 1, item=item)

    def _close_item(self, status: str) -> None:
        self._items[-1]["status"] = status
        self._emit("output_item.done", output_index=len(self._items) - 1, item=self._items[-1])

    def _emit_for_part(self, name: str, **fields: Any) -> None:
        logprobs: Json = {"logprobs": []} if name.startswith("output_text") else {}
        self._emit_for_item(name, content_index=0, **fields, **logprobs)

    def _emit_for_item(self, name: str, /, **fields: Any) -> None:
        self._emit(name, item_id=self._items[-1]["id"], output_index=len(self._items) - 1, **fields)

    def _emit(self, name: str, /, **fields: Any) -> None:
        """Encoded at once, since the items go on changing."""
        if self.is_streamed:
            event = {"type": f"response.{name}", "sequence_number": self._num_events, **fields}
            self._events.append(f"event: response.{name}\ndata: {json.dumps(event)}\n\n")
            self._num_events += 1

    def _take_events(self) -> bytes:
        events, self._events = self._events, []
        return "".join(events).encode()

    def _usage(self, result: RequestOutput) -> Json:
        prompt, output = len(result.prompt_token_ids), len(result.outputs[0].token_ids)
        tokenizer = self.requests[0].tokenizer
        assert tokenizer is not None
        reasoning = len(encode(tokenizer, "".join(self._thought), add_special_tokens=False))
        cached = result.num_cached_tokens
        return {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": output,
            "output_tokens_details": {"reasoning_tokens": min(reasoning, output)},
            "total_tokens": prompt + output,
        }
