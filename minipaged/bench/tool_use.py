"""How well a model uses tools when it is left to choose: `python -m minipaged.bench.tool_use`.

Each question has one right call. The model then gets that call's result, and its answer counts
if it holds the fact from the result. Everything is printed, so that you can judge it too.
"""

import json
from typing import Annotated, Any, NamedTuple

import typer

from minipaged import LLM, SamplingParams


def _tool(name: str, description: str, **types: str) -> dict[str, Any]:
    properties = {argument: {"type": kind} for argument, kind in types.items()}
    schema = {"type": "object", "properties": properties, "required": list(types)}
    function = {"name": name, "description": description, "parameters": schema}
    return {"type": "function", "function": function}


TOOLS = [
    _tool("get_weather", "Get the current weather in a city.", city="string"),
    _tool("multiply", "Multiply two numbers.", a="number", b="number"),
    _tool("get_stock_price", "Get a share's price from its ticker symbol.", ticker="string"),
    _tool("track_order", "Find out where an order is.", order_id="integer"),
    _tool("get_time", "Get the current time."),
]


class Question(NamedTuple):
    text: str
    name: str
    arguments: dict[str, Any]
    result: str
    fact: str


QUESTIONS = [
    Question(
        "What is the weather in Oslo?", "get_weather", {"city": "Oslo"}, "Sleet, 2 C", "sleet"
    ),
    Question("How warm is it in Lima now?", "get_weather", {"city": "Lima"}, "Cloudy, 19 C", "19"),
    Question("Is it raining in Kyoto?", "get_weather", {"city": "Kyoto"}, "Sunny, 24 C", "sunny"),
    Question("What is 317 times 29?", "multiply", {"a": 317, "b": 29}, "9193", "9193"),
    Question(
        "I buy 48 boxes of 36 eggs. How many eggs?", "multiply", {"a": 48, "b": 36}, "1728", "1728"
    ),
    Question("What does NVDA trade at?", "get_stock_price", {"ticker": "NVDA"}, "$141.20", "141.2"),
    Question("How much is one Apple share?", "get_stock_price", {"ticker": "AAPL"}, "$233", "233"),
    Question(
        "Where is my order 5521?", "track_order", {"order_id": 5521}, "At the Leeds depot", "leeds"
    ),
    Question(
        "Has order number 87 arrived?",
        "track_order",
        {"order_id": 87},
        "Delivered on Monday",
        "monday",
    ),
    Question("What time is it?", "get_time", {}, "14:35", ":35"),
]
NEED_NO_TOOL = [
    "Hello!",
    "Who wrote Hamlet?",
    "Thanks, that is all.",
    "What is the capital of Peru?",
]
GREEDY = SamplingParams(temperature=0, max_tokens=96)


def ask(llm: LLM, question: Question) -> tuple[bool, bool]:
    """Whether the call was right, and whether the answer was."""
    messages: list[dict[str, Any]] = [{"role": "user", "content": question.text}]
    reply = llm.chat(messages, GREEDY, tools=TOOLS, use_tqdm=False)[0].outputs[0]
    print(f"\n{question.text}\n  {reply.text!r}")
    calls = [(c.function.name, json.loads(c.function.arguments)) for c in reply.tool_calls]
    if calls != [(question.name, question.arguments)]:
        return False, False
    messages += [
        {"role": "assistant", "content": reply.content, "tool_calls": reply.tool_calls},
        {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": question.result},
    ]
    reply = llm.chat(messages, GREEDY, tools=TOOLS, use_tqdm=False)[0].outputs[0]
    print(f"  {question.result}\n  {reply.text!r}")
    answer = (reply.content or "").lower().replace(",", "")
    return True, not reply.tool_calls and question.fact in answer


def main(model: Annotated[str, typer.Argument()] = "HuggingFaceTB/SmolLM2-1.7B-Instruct") -> None:
    with LLM(model, max_model_len=2048, num_blocks=256) as llm:
        outcomes = [ask(llm, question) for question in QUESTIONS]
        calls = sum(right_call for right_call, _ in outcomes)
        answers = sum(right_answer for _, right_answer in outcomes)
        chats = [[{"role": "user", "content": text}] for text in NEED_NO_TOOL]
        results = llm.chat(chats, GREEDY, tools=TOOLS, use_tqdm=False)
        needless = sum(bool(result.outputs[0].tool_calls) for result in results)
    print(f"\nOf {len(QUESTIONS)} questions: {calls} right calls, {answers} right answers.")
    print(f"Of {len(NEED_NO_TOOL)} messages that need no tool, {needless} got a call.")


if __name__ == "__main__":
    typer.run(main)
