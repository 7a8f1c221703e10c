"""Tools, chat templates in each family's format, and a way to put words in a model's mouth."""

import json

import torch

from support.tiny import byte_tokenizer

END = 1


def function(name, strict=False, **properties):
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    schema["additionalProperties"] = False
    return {"type": "function", "function": {"name": name, "parameters": schema, "strict": strict}}


def tools(strict=False):
    return [
        function("weather", strict, city={"type": "string", "maxLength": 5}),
        function("roll", strict, sides={"enum": [6, 20]}),
    ]


def _template(call, generation=""):
    return (
        "{% if tools %}tools: {{ tools | tojson }}\n{% endif %}"
        "{% for m in messages %}{{ m.role }}: {{ m.content }}"
        "{% for c in m.tool_calls or [] %}" + call + "{% endfor %}{{ '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}assistant:" + generation + "{% endif %}"
    )


_NAME, _ARGUMENTS = '"name": "{{ c.function.name }}"', "{{ c.function.arguments | tojson }}"
_HERMES = f'<tool_call>\n{{{_NAME}, "arguments": {_ARGUMENTS} }}\n</tool_call>'
_ONE_CALL = "{{ '' if loop.first else raise_exception('one call at a time') }}"
_NINE = "{{ '' if c.id | length == 9 else raise_exception('an id has nine characters') }}"
_PYTHON = (
    "{{ c.function.name }}({% for key, value in c.function.arguments.items() %}"
    "{{ key }}={{ value | tojson }}{% endfor %})"
)
TEMPLATES = {
    "hermes": _template(_HERMES),
    "llama3_json": _template(_ONE_CALL + f'{{{_NAME}, "parameters": {_ARGUMENTS} }}'),
    "smollm2": byte_tokenizer().chat_template,  # it ignores tools
    "qwen3_coder": _template(
        "<tool_call>\n<function={{ c.function.name }}>" + _ARGUMENTS + "</function></tool_call>"
    ),
    "gemma4": _template("<|tool_call>call:{{ c.function.name }}" + _ARGUMENTS + "<tool_call|>"),
    "mistral": _template("[TOOL_CALLS]{{ c.function.name }}[ARGS]" + _ARGUMENTS),
    "mistral_nemo": _template(_NINE + "[TOOL_CALLS][{{ c.function | tojson }}]"),
    "phi4_mini": (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}"
        "{% if m.tools %}<|tool|>{{ m.tools }}<|/tool|>{% endif %}{% endfor %}assistant:"
    ),
    "granite": "{% if tools %}Call with <|tool_call|>.{% endif %}" + _template(""),
    "lfm2": _template(f"<|tool_call_start|>[{_PYTHON}]<|tool_call_end|>"),
    "olmo3": _template(f"<function_calls>{_PYTHON}</function_calls>"),
    "pythonic": _template(f"[{_PYTHON}]"),
    "xml": _template("<call={{ c.function.name }}>" + _ARGUMENTS + "</call>"),
    "may think": _template(_HERMES) + "{# <think> #}",
    "opened": _template(_HERMES, "<think>\n"),
    "closed": _template(_HERMES, "<think>\n\n</think>\n\n"),
}


class Script:
    """A logits processor that says `text` and ends, as far as the request's mask lets it."""

    def __init__(self, text="", tokenizer=None):
        self.tokenizer = tokenizer or byte_tokenizer()
        self.say(text)

    def say(self, text):
        self.token_ids = iter(self.tokenizer.encode(text, add_special_tokens=False))

    def __call__(self, input_ids, scores):
        return scores.index_add(1, torch.tensor([next(self.token_ids, END)]), torch.tensor([[1e4]]))


def plain(calls):
    return [(call.function.name, json.loads(call.function.arguments)) for call in calls or ()]
