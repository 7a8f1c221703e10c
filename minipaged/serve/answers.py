"""The engine's outputs in OpenAI's formats.

An unstreamed reply is built by the same code as a stream, as one delta. So the two cannot differ.
"""

import dataclasses
import json
import time
import uuid
from functools import partial
from typing import Any

from minipaged.engine.choices import Request
from minipaged.outputs import CompletionOutput, Logprob, Logprobs, RequestOutput
from minipaged.serve import protocol
from minipaged.serve.errors import ApiError
from minipaged.text.detokenizer import Detokenizer, decode
from minipaged.text.reply_format import ReplyFormat
from minipaged.text.reply_parser import parser_for
from minipaged.text.token_texts import token_bytes, token_text

Json = dict[str, Any]
LEAST_LOGPROB = -9999.0  # JSON has no infinity


class Answer:
    """One choice, and how much of it the client has had."""

    def __init__(self, index: int, request: Request, asked: protocol.Generation) -> None:
        self.index, self.request, self.asked = index, request, asked
        self.num_characters = self.num_tokens = 0
        self.has_begun = False
        self.finish_reason: str | None = None

    def delta(self, result: RequestOutput, output: CompletionOutput) -> Json | None:
        text = output.text[self.num_characters :]
        token_ids = output.token_ids[self.num_tokens :]
        wants_tokens = output.logprobs is not None or self.asked.return_token_ids
        if self.finish_reason or not (text or output.finish_reason or (token_ids and wants_tokens)):
            return None
        logprobs = None if output.logprobs is None else output.logprobs[self.num_tokens :]
        self.num_characters, self.num_tokens = len(output.text), len(output.token_ids)
        choice: Json = {"index": self.index, "finish_reason": output.finish_reason}
        if self.asked.max_tokens == 0:  # only the echo was wanted
            text, token_ids, choice["finish_reason"] = "", [], "length"
        self.finish_reason = output.finish_reason
        if self.finish_reason == "error":
            choice["stop_reason"] = output.stop_reason
        choice |= self.content(result, text, token_ids, logprobs)
        if self.asked.return_token_ids:
            choice["token_ids"] = token_ids
        self.has_begun = True
        return choice

    def content(
        self,
        result: RequestOutput,
        text: str,
        token_ids: list[int],
        logprobs: list[Logprobs] | None,
    ) -> Json:
        raise NotImplementedError


class ChatAnswer(Answer):
    def __init__(
        self, index: int, request: Request, asked: protocol.Chat, reply: ReplyFormat
    ) -> None:
        super().__init__(index, request, asked)
        self.parser = None if reply.is_plain else parser_for(reply)
        self.shows_reasoning = asked.include_reasoning
        self.has_calls = False

    def delta(self, result: RequestOutput, output: CompletionOutput) -> Json | None:
        choice = super().delta(result, output)
        if choice and self.has_calls and choice["finish_reason"] == "stop":
            choice["finish_reason"] = "tool_calls"
        return choice

    def content(
        self,
        result: RequestOutput,
        text: str,
        token_ids: list[int],
        logprobs: list[Logprobs] | None,
    ) -> Json:
        message = ({} if self.has_begun else {"role": "assistant"}) | self._message(text)
        content = {"delta" if self.asked.stream else "message": message, "logprobs": None}
        if logprobs is None:
            return content
        entries = [
            self._describe(token_id, row) | {"top_logprobs": self._best(row)}
            for token_id, row in zip(token_ids, logprobs, strict=True)
        ]
        return content | {"logprobs": {"content": entries}}

    def _message(self, text: str) -> Json:
        if self.finish_reason == "error":  # or a client would parse it
            return {"content": None}
        if self.parser is None:
            return {"content": text}
        parts = self.parser.feed(text, self.finish_reason)
        message: Json = {"content": parts.content}
        if not self.asked.stream and (parts.tool_calls or parts.reasoning):
            message["content"] = parts.content or None
        if parts.reasoning and self.shows_reasoning:
            message["reasoning"] = parts.reasoning
        if parts.tool_calls:
            self.has_calls = True
            message["tool_calls"] = [
                ({"index": index} if self.asked.stream else {}) | dataclasses.asdict(call)
                for index, call in enumerate(parts.tool_calls)
            ]
        return message

    def _best(self, row: Logprobs) -> list[Json]:
        return [self._describe(each, row) for each in _ranked(row)[: self.request.params.logprobs]]

    def _describe(self, token_id: int, row: Logprobs) -> Json:
        assert self.request.tokenizer is not None
        entry, encoded = row[token_id], token_bytes(self.request.tokenizer, token_id)
        return {"token": entry.decoded_token, "logprob": _finite(entry), "bytes": list(encoded)}


class CompletionAnswer(Answer):
    def content(
        self,
        result: RequestOutput,
        text: str,
        token_ids: list[int],
        logprobs: list[Logprobs] | None,
    ) -> Json:
        if not self.has_begun:
            self.offset, self.pieces = 0, None if logprobs is None else self.request.detokenizer()
        self.columns: Json = {
            "tokens": [],
            "token_logprobs": [],
            "top_logprobs": [],
            "text_offset": [],
        }
        about_prompt = {} if self.has_begun else _about_prompt(self.asked, result)
        if getattr(self.asked, "echo", False) and not self.has_begun:
            text = self._echo(result) + text
        for token_id, row in zip(token_ids, logprobs or (), strict=False):
            self._add_token(token_id, row)
            if self.pieces:
                self.offset += len(self.pieces.append(token_id))
        return {"text": text, "logprobs": None if logprobs is None else self.columns} | about_prompt

    def _echo(self, result: RequestOutput) -> str:
        tokenizer, token_ids = self.request.tokenizer, result.prompt_token_ids
        assert tokenizer is not None
        text = result.prompt or decode(tokenizer, token_ids, skip_special_tokens=False)
        pieces = Detokenizer(tokenizer, [], skip_special_tokens=False, is_text=True)
        for token_id, row in zip(token_ids, result.prompt_logprobs or (), strict=False):
            self._add_token(token_id, _top(row, token_id, self.request.params.logprobs or 0))
            piece = pieces.append(token_id)
            if text.startswith(piece, self.offset):  # a start token has no text in the prompt
                self.offset += len(piece)
        self.offset = len(text)
        return text

    def _add_token(self, token_id: int, row: Logprobs | None) -> None:
        assert self.request.tokenizer is not None
        # Tokens that are parts of characters all read alike. The most likely keeps the name.
        row = row or {}
        best = {row[each].decoded_token: _finite(row[each]) for each in reversed(_ranked(row))}
        self.columns["tokens"].append(token_text(self.request.tokenizer, token_id))
        self.columns["token_logprobs"].append(_finite(row[token_id]) if row else None)
        self.columns["top_logprobs"].append(dict(reversed(best.items())) if best else None)
        self.columns["text_offset"].append(self.offset)


class Answers:
    """All the choices of one HTTP request."""

    def __init__(
        self,
        asked: protocol.Generation,
        requests: list[Request],
        model: str,
        reply: ReplyFormat | None = None,
    ) -> None:
        """A chat has a `reply`."""
        self.asked, self.requests, self.is_streamed = asked, requests, asked.stream
        has_logprobs = requests[0].params.logprobs is not None
        self.is_slow_to_format = has_logprobs or getattr(asked, "echo", False)
        self.is_slow_to_format |= asked.prompt_logprobs is not None or asked.return_token_ids
        self.results: dict[str, RequestOutput] = {}
        is_chat, n = reply is not None, requests[0].params.n
        kind: Any = partial(ChatAnswer, reply=reply) if reply else CompletionAnswer
        self._answers = {
            request.request_id: [kind(number * n + i, request, asked) for i in range(n)]
            for number, request in enumerate(requests)
        }
        chat_object = "chat.completion.chunk" if asked.stream else "chat.completion"
        self.id = f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._owes_prompt = is_chat  # a completion has these fields in each choice instead
        self._envelope = {
            "id": self.id,
            "object": chat_object if is_chat else "text_completion",
            "created": int(time.time()),
            "model": asked.model or model,
        }

    def events(self, result: RequestOutput) -> bytes:
        options = self.asked.stream_options
        usage = {"usage": self._usage()} if options.continuous_usage_stats else {}
        return _events([self._chunk([choice], result) | usage for choice in self._deltas(result)])

    def last_events(self, error: ApiError | None) -> bytes:
        chunks = [error.body()] if error else []
        if self.asked.stream_options.include_usage and not error:
            chunks = [self._envelope | {"choices": [], "usage": self._usage()}]
        return _events(chunks) + b"data: [DONE]\n\n"

    def abandon(self) -> None:
        """The client has left. Unlike a response, a completion is not stored."""

    def whole(self) -> Json:
        choices = [
            c for request_id in self._answers for c in self._deltas(self.results[request_id])
        ]
        return self._chunk(choices, next(iter(self.results.values()))) | {"usage": self._usage()}

    def _chunk(self, choices: list[Json], result: RequestOutput) -> Json:
        about_prompt = _about_prompt(self.asked, result) if self._owes_prompt else {}
        self._owes_prompt = False
        return self._envelope | {"choices": choices} | about_prompt

    def _deltas(self, result: RequestOutput) -> list[Json]:
        pairs = zip(self._answers[result.request_id], result.outputs, strict=True)
        return [delta for answer, output in pairs if (delta := answer.delta(result, output))]

    def _usage(self) -> Json:
        results = self.results.values()
        prompt = sum(len(result.prompt_token_ids) for result in results)
        completion = sum(len(output.token_ids) for result in results for output in result.outputs)
        if self.asked.max_tokens == 0:  # an echo alone: the one token that was drawn is not shown
            completion = 0
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(r.num_cached_tokens for r in results)},
        }


def _events(chunks: list[Json]) -> bytes:
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks).encode()


def _ranked(row: Logprobs) -> list[int]:
    return sorted(row, key=lambda token_id: row[token_id].rank)


def _finite(entry: Logprob) -> float:
    return entry.logprob if entry.logprob > LEAST_LOGPROB else LEAST_LOGPROB


def _top(row: Logprobs | None, token_id: int, count: int) -> Logprobs | None:
    """`echo` and `prompt_logprobs` share one row, and may ask for different numbers of tokens."""
    if row is None:  # the first token has none
        return None
    return {i: entry for i, entry in row.items() if i == token_id or entry.rank <= count}


def _about_prompt(asked: protocol.Generation, result: RequestOutput) -> Json:
    """vLLM's `prompt_token_ids` and `prompt_logprobs`."""
    fields: Json = {"prompt_token_ids": result.prompt_token_ids} if asked.return_token_ids else {}
    if (count := asked.prompt_logprobs) is not None:
        pairs = zip(result.prompt_logprobs or (), result.prompt_token_ids, strict=True)
        rows = [_top(row, token_id, count) for row, token_id in pairs]
        fields["prompt_logprobs"] = [None if row is None else _as_json(row) for row in rows]
    return fields


def _as_json(row: Logprobs) -> Json:
    return {str(i): vars(entry) | {"logprob": _finite(entry)} for i, entry in row.items()}
