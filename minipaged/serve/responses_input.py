"""A request to `/v1/responses` becomes a chat request. Nothing is stored between requests."""

from typing import Any, Literal

from pydantic import Field

from minipaged import checks
from minipaged.serve import limits
from minipaged.serve.errors import ApiError
from minipaged.serve.protocol import Body, Chat, Salt, Sampling

NOTHING_IS_STORED = "this server stores no responses. Send the whole conversation as input."
_NEED_STORAGE = ("previous_response_id", "conversation", "prompt", "store", "background")


class Text(Body):
    format: dict[str, Any] = Field(default={"type": "text"})
    verbosity: Literal["low", "medium", "high"] = "medium"  # a hint, which no template takes


class Reasoning(Body):
    effort: Literal["none"] = "none"
    summary: Literal["auto"] = "auto"


class ResponseRequest(Sampling):
    model: str | None = None
    input: Any
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    n: Literal[1] = 1
    stream: bool = False
    stream_options: Body = Body()
    text: Text = Text()
    tools: list[dict[str, Any]] = Field([], fail_fast=True)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    # Clients ask for this in order to send reasoning back. Ours can be sent back as it is.
    include: list[Literal["reasoning.encrypted_content"]] = Field([], fail_fast=True)
    truncation: Literal["disabled"] = "disabled"
    top_logprobs: Literal[0] = 0
    metadata: Any = None
    request_id: str | None = None
    cache_salt: Salt | None = None
    chat_template_kwargs: dict[str, Any] = Field({})

    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None
    store: bool = False
    background: bool = False

    def may_hold_grammar(self) -> bool:
        return bool(super().may_hold_grammar() or self.tools or self.text.format != Text().format)

    def as_chat(self) -> Chat:
        for name in _NEED_STORAGE:
            if getattr(self, name):
                problem = f"{name} is not supported: {NOTHING_IS_STORED}"
                raise ApiError(400, problem, name, "unsupported_parameter")
        shared = {"model", "stream", "parallel_tool_calls", "chat_template_kwargs", "cache_salt"}
        fields = {name: getattr(self, name) for name in shared | set(Sampling.model_fields)}
        fields |= {
            "messages": _messages(self.instructions, self.input),
            "max_tokens": self.max_output_tokens,
            "tools": [_nested(f"tools[{i}]", tool) for i, tool in enumerate(self.tools)],
            "tool_choice": _nested("tool_choice", self.tool_choice),
            "response_format": _response_format(self.text.format),
        }
        return Chat.from_fields(fields)


def _nested(where: str, tool: Any) -> Any:
    """Chat completions keep a function's fields one level down."""
    if not isinstance(tool, dict):
        return tool
    if (kind := tool.get("type")) != "function":
        problem = f"{where} has the type {kind!r}. Only 'function' is supported."
        raise ApiError(400, problem, where, "unsupported_parameter")
    if "name" not in tool:
        raise ApiError(400, f"On this route, {where} needs its name beside its type.", where)
    known = ("name", "description", "parameters", "strict")
    return {"type": "function", "function": {name: tool[name] for name in known if name in tool}}


def _response_format(text_format: dict[str, Any]) -> dict[str, Any]:
    checks.one_of(
        "text.format.type", text_format.get("type"), ["text", "json_object", "json_schema"]
    )
    if text_format["type"] == "json_schema" and not isinstance(text_format.get("schema"), dict):
        checks.reject("text.format.schema", "a JSON schema", text_format.get("schema"))
    return text_format | {"json_schema": text_format}


def _messages(instructions: str | None, items: Any) -> list[dict[str, Any]]:
    items = [{"role": "user", "content": items}] if isinstance(items, str) else items
    if not isinstance(items, list) or not items:
        checks.reject("input", "a string or a non-empty list of items", items)
    checks.integer("The number of items in input", len(items), 1, limits.MESSAGES - 1)
    messages: list[dict[str, Any]] = []
    for index, item in enumerate(items):
        message = _message(f"input[{index}]", item)
        last = messages[-1] if messages else {}
        if _continues_turn(last, message):
            calls = last.setdefault("tool_calls", [])
            calls += message.pop("tool_calls", [])
            if last.get("reasoning") and message.get("reasoning"):
                last["reasoning"] += "\n" + message.pop("reasoning")
            last |= {key: value for key, value in message.items() if value}
        else:
            messages.append(message)
    if instructions and messages[0]["role"] in ("system", "developer"):  # templates allow only one
        messages[0]["content"] = f"{instructions}\n\n{messages[0]['content']}"
    elif instructions:
        messages.insert(0, {"role": "system", "content": instructions})
    return messages


def _continues_turn(last: dict[str, Any], message: dict[str, Any]) -> bool:
    """One turn's reasoning, text and calls are separate items, and its reasoning comes first."""
    if not last.get("role") == message["role"] == "assistant":
        return False
    return not (last.get("content") and (message.get("content") or message.get("reasoning")))


def _message(where: str, item: Any) -> dict[str, Any]:
    if not isinstance(item, dict):
        checks.reject(where, "an object", item)
    match item.get("type") or "message":
        case "message":
            checks.one_of(
                f"{where}.role", item.get("role"), ["user", "assistant", "system", "developer"]
            )
            return {"role": item["role"], "content": _text(f"{where}.content", item.get("content"))}
        case "reasoning":
            thought = _text(f"{where}.content", item.get("content") or "")
            return {"role": "assistant", "reasoning": thought}
        case "function_call":
            function = {"name": item.get("name"), "arguments": item.get("arguments")}
            call = {"id": item.get("call_id"), "type": "function", "function": function}
            return {"role": "assistant", "tool_calls": [call]}
        case "function_call_output":
            if not isinstance(call_id := item.get("call_id"), str):
                checks.reject(f"{where}.call_id", "a string", call_id)
            output = _text(f"{where}.output", item.get("output"))
            return {"role": "tool", "tool_call_id": call_id, "content": output}
        case "item_reference":
            raise ApiError(400, f"{where} is an item_reference, but {NOTHING_IS_STORED}", where)
        case kind:
            raise ApiError(400, f"{where} has the type {kind!r}, which is not supported.", where)


def _text(where: str, content: Any) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        checks.reject(where, "a string or a list of parts", content)
    for part in content:
        kinds = ["input_text", "output_text", "reasoning_text"]
        checks.one_of(f"The type of a part of {where}", part.get("type"), kinds)
        if not isinstance(part.get("text"), str):
            checks.reject(f"The text of a part of {where}", "a string", part.get("text"))
    return "\n".join(part["text"] for part in content)
