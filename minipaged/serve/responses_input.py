"""A request to `/v1/responses` becomes a chat request."""

from typing import Any, Literal

from pydantic import Field

from minipaged import checks
from minipaged.serve.errors import ApiError
from minipaged.serve.protocol import Body, Chat, Effort, Salt, Sampling
from minipaged.serve.responses_history import is_reference, join_turns

# These have the same name and meaning in a chat.
_SHARED_FIELDS = (
    *Sampling.model_fields,
    *("model", "stream", "parallel_tool_calls", "chat_template_kwargs"),
    *("cache_salt", "user", "safety_identifier"),
)


class Text(Body):
    format: dict[str, Any] = Field(default={"type": "text"})
    verbosity: Literal["low", "medium", "high"] = "medium"  # a hint, which no template takes


class Reasoning(Body):
    effort: Effort | None = None
    summary: Literal["auto", "concise", "detailed", "none"] = "auto"  # the whole thought is sent
    context: Literal["auto"] = "auto"  # the template decides which earlier thoughts it shows
    mode: Literal["standard"] = "standard"


class ResponseRequest(Sampling):
    model: str | None = None
    input: Any = Field([])
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: int | None = Field(None, ge=1)
    n: Literal[1] = 1
    stream: bool = False
    stream_options: Body = Body()
    text: Text = Text()
    tools: list[dict[str, Any]] = Field([], fail_fast=True)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    reasoning_effort: Effort | None = None  # a chat's name for `reasoning.effort`
    include_reasoning: bool = True
    # Clients ask for this in order to send reasoning back. Ours can be sent back as it is.
    include: list[Literal["reasoning.encrypted_content"]] = Field([], fail_fast=True)
    truncation: Literal["disabled", "auto"] = "disabled"
    top_logprobs: Literal[0] = 0
    metadata: Any = None
    request_id: str | None = None
    cache_salt: Salt | None = None
    user: Any = None
    safety_identifier: Any = None
    chat_template_kwargs: dict[str, Any] = Field({})

    @property
    def effort(self) -> Effort | None:
        return self.reasoning.effort or self.reasoning_effort

    def may_hold_grammar(self) -> bool:
        return bool(super().may_hold_grammar() or self.tools or self.text.format != Text().format)

    def may_recall_text(self) -> bool:
        items = self.input if isinstance(self.input, list) else []
        return bool(self.previous_response_id) or any(map(is_reference, items))

    def as_chat(self, history: list[dict[str, Any]]) -> Chat:
        fields = {name: getattr(self, name) for name in _SHARED_FIELDS} | {
            "messages": join_turns(self.instructions, history),
            "max_tokens": self.max_output_tokens,
            "tools": [_nested(f"tools[{i}]", tool) for i, tool in enumerate(self.tools)],
            "tool_choice": _tool_choice(self.tool_choice),
            "response_format": _response_format(self.text.format),
            "reasoning_effort": self.effort,
        }
        return Chat.from_fields(fields)


def _tool_choice(choice: Any) -> Any:
    if not isinstance(choice, dict) or choice.get("type") != "allowed_tools":
        return _nested("tool_choice", choice)
    if not isinstance(listed := choice.get("tools"), list):
        checks.reject("tool_choice.tools", "a list", listed)
    tools = [_nested(f"tool_choice.tools[{i}]", tool) for i, tool in enumerate(listed)]
    allowed = {"mode": choice.get("mode", "auto"), "tools": tools}
    return {"type": "allowed_tools", "allowed_tools": allowed}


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
