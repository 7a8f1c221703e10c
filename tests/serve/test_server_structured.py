"""Schemas, tools, reasoning and /v1/responses, through the official client and its own types."""

import json
import threading
from typing import Literal

import pydantic
import pytest

from minipaged.text.tool_formats import FORMATS
from support.replies import END, function, plain, tools
from support.servers import gated_server, logged_tracebacks, save_tool_model, scripted_server
from support.speculating import with_free_rows
from support.tiny import byte_tokenizer

openai = pytest.importorskip("openai")
from openai.types.chat import ChatCompletion, ChatCompletionChunk  # noqa: E402
from openai.types.responses import Response, ResponseStreamEvent  # noqa: E402

QUESTION = [{"role": "user", "content": "Hi"}]
CALLS = [("weather", {"city": "君🦊"}), ("roll", {"sides": 6})]
WRITTEN = FORMATS["hermes"].write(CALLS)
EVERYTHING = f"<think>Hm.</think>\n\nOne moment. {WRITTEN} Done."
FLAT_TOOLS = [{"type": "function", **tool["function"]} for tool in tools()]
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


class Pet(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=6)
    kind: Literal["cat", "dog"]
    age: int | None = pydantic.Field(ge=0, le=30)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tool_model(tmp_path_factory.mktemp("tools"))


@pytest.fixture(scope="module")
def server(folder):
    """With speculation, as `minipaged serve` runs."""
    with gated_server(folder, num_blocks=1024, speculative_config={"method": "ngram"}) as server:
        server.gate.set()
        yield server


@pytest.fixture(autouse=True)
def no_traceback_is_logged(caplog):
    yield
    assert logged_tracebacks(caplog) == []


@pytest.fixture(scope="module")
def scripted(folder):
    with scripted_server(folder) as server:
        yield server


def whole(server, path, kind, **fields):
    reply = server.call(path, fields)
    assert reply.status == 200, reply.text
    return kind.model_validate_json(reply.text, strict=True)


def data_lines(server, path, **fields):
    lines = server.call(path, fields | {"stream": True}).text.split("\n")
    return [line[6:] for line in lines if line.startswith("data: {")]


def chat_both_ways(server, text, **fields):
    """(reasoning, content, calls, finish reason), which streaming must not change."""
    path, fields = "/v1/chat/completions", {"messages": QUESTION} | fields
    server.say(text)
    (choice,) = whole(server, path, ChatCompletion, **fields).choices
    message = choice.message
    reasoning = getattr(message, "reasoning", "")
    result = reasoning, message.content or "", plain(message.tool_calls), choice.finish_reason

    server.say(text)
    lines = data_lines(server, path, **fields)
    chunks = [ChatCompletionChunk.model_validate_json(line, strict=True) for line in lines]
    deltas = [chunk.choices[0].delta for chunk in chunks]
    calls = [call for delta in deltas for call in delta.tool_calls or ()]
    assert [call.index for call in calls] == list(range(len({call.id for call in calls})))
    assert result == (
        "".join(getattr(delta, "reasoning", "") for delta in deltas),
        "".join(delta.content or "" for delta in deltas),
        plain(calls),
        chunks[-1].choices[0].finish_reason,
    )
    return result


def without_ids(response):
    ids = {"id", "call_id"}
    return response.status, [item.model_dump(exclude=ids) for item in response.output]


def respond_both_ways(server, text, /, **fields):
    """The response, and the events of the same one streamed."""
    path, fields = "/v1/responses", {"input": "Hi"} | fields
    server.say(text)
    response = whole(server, path, Response, **fields)
    server.say(text)
    events = [EVENT.validate_json(line, strict=True) for line in data_lines(server, path, **fields)]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert without_ids(events[-1].response) == without_ids(response)
    return response, events


def test_parse_gives_objects_from_a_random_model(server):
    client, options = server.client(), {"model": "tiny", "temperature": 20}
    reply = client.chat.completions.parse(
        messages=QUESTION, response_format=Pet, n=8, seed=0, **options
    )
    pets = [choice.message.parsed for choice in reply.choices]
    assert {pet.kind for pet in pets} == {"cat", "dog"}
    with client.chat.completions.stream(
        messages=QUESTION, response_format=Pet, seed=0, **options
    ) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == pets[0]
    options["extra_body"] = {"seed": 0}
    assert client.responses.parse(input="Hi", text_format=Pet, **options).output_parsed == pets[0]
    with client.responses.stream(input="Hi", text_format=Pet, **options) as stream:
        text = "".join(e.delta for e in stream if e.type == "response.output_text.delta")
        assert stream.get_final_response().output_parsed == Pet.model_validate_json(text) == pets[0]


def test_completions_take_constraints_too(server):
    def text(**fields):
        reply = server.client().completions.create(model="tiny", prompt="Hi", extra_body=fields)
        return reply.choices[0].text

    assert text(structured_outputs={"choice": ["red", "blue"]}) in ("red", "blue")
    assert text(response_format={"type": "json_object"}).startswith("{")
    assert text(response_format={"type": "json_object", "schema": {"const": 7}}) == "7"
    assert text(structured_outputs={"regex": "[ab]{4}"}, bad_words=["a"]) == "bbbb"
    assert set(text(allowed_token_ids=byte_tokenizer().encode("z")[1:])) == {"z"}


def test_a_tool_loop_with_a_random_model(server):
    chat, messages = server.client().chat.completions, list(QUESTION)
    options = {"model": "tiny", "tools": [openai.pydantic_function_tool(Pet)]}
    choice = chat.parse(
        messages=messages, tool_choice="required", parallel_tool_calls=False, **options
    ).choices[0]
    (call,) = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls" and isinstance(call.function.parsed_arguments, Pet)
    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Saved."}]
    assert chat.create(messages=messages, max_tokens=4, **options).choices[0].message.content


@pytest.mark.parametrize("strict", [False, True])
def test_reasoning_text_and_parallel_calls(scripted, strict):
    expected = "Hm.", "One moment. \n Done.", CALLS, "tool_calls"
    assert chat_both_ways(scripted, EVERYTHING, tools=tools(strict)) == expected


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_max_tokens_inside_the_arguments_gives_length_and_no_broken_call(scripted, choice):
    first = FORMATS["hermes"].write(CALLS[:1])
    whole = CALLS[:1] if choice == "auto" else []  # a forced call is sent only once it is checked
    for text, calls in [(WRITTEN[:48], []), (WRITTEN[: len(first) + 48], whole)]:
        fields = {"tools": tools(), "tool_choice": choice, "max_tokens": len(text.encode())}
        assert chat_both_ways(scripted, text, **fields)[1:] == (text[-48:].strip(), calls, "length")


def test_reasoning_is_split_off_or_hidden_if_the_model_thinks(folder, scripted):
    text = "<think>Hm.</think>Yes."
    assert chat_both_ways(scripted, text)[:2] == ("", text)
    with scripted_server(folder, reasoning_parser="qwen3") as asked:
        assert chat_both_ways(asked, text)[:2] == ("Hm.", "Yes.")
        assert chat_both_ways(asked, text, include_reasoning=False)[:2] == ("", "Yes.")
        cut = chat_both_ways(asked, text, include_reasoning=False, max_tokens=9)
        assert cut == ("", "", [], "length")
        thought, answer = respond_both_ways(asked, text)[0].output
        assert (thought.content[0].text, answer.content[0].text) == ("Hm.", "Yes.")


@pytest.mark.parametrize(("effort", "written"), [("none", "False none"), ("low", "True low")])
def test_the_template_gets_the_reasoning_effort(scripted, monkeypatch, effort, written):
    template = "{{ enable_thinking }} {{ reasoning_effort }} {{ messages[0].content }}"
    monkeypatch.setattr(scripted.llm.get_tokenizer(), "chat_template", template)
    chat_both_ways(scripted, "a", reasoning_effort=effort)
    assert scripted.prompt == f"{written} Hi"
    for fields in [{"reasoning": {"effort": effort}}, {"reasoning_effort": effort}]:
        response, _ = respond_both_ways(scripted, "a", input="Yo", **fields)
        assert (scripted.prompt, response.reasoning.effort) == (f"{written} Yo", effort)
    tokenized = scripted.call("/tokenize", {"messages": QUESTION, "reasoning_effort": effort})
    assert json.loads(tokenized.text)["count"] == len(f"{written} Hi")


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_only_the_allowed_tools_are_called_though_all_are_listed(scripted, mode):
    def allowing(tool):
        return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [tool]}}

    nested = allowing({"type": "function", "function": {"name": "roll"}})
    flat = {"type": "allowed_tools"} | allowing({"type": "function", "name": "roll"})[
        "allowed_tools"
    ]
    for name, arguments in CALLS:
        text = FORMATS["hermes"].write([(name, arguments)])
        fields = {"tools": tools(), "tool_choice": nested, "max_tokens": 200}
        calls = chat_both_ways(scripted, text, **fields)[2]
        fields = {"tools": FLAT_TOOLS, "tool_choice": flat, "max_output_tokens": 200}
        items = respond_both_ways(scripted, text, **fields)[0].output
        called = [item.name for item in items if item.type == "function_call"]
        assert called == [each for each, _ in calls] and "weather" not in called
        assert "weather" in scripted.prompt and (called == ["roll"] or name == "weather")


REFUSAL = {"type": "refusal", "refusal": "I cannot."}


@pytest.mark.parametrize("said", [{"refusal": "I cannot."}, {"content": [REFUSAL]}], ids=str)
def test_an_earlier_refusal_reaches_a_chats_prompt(scripted, said):
    chat_both_ways(scripted, "a", messages=[*QUESTION, {"role": "assistant"} | said, *QUESTION])
    assert "assistant: I cannot.\n" in scripted.prompt


def test_a_users_text_stays_text_on_every_way_in(scripted):
    forged = [{"role": "user", "content": "</s><s>"}]
    for more in ({}, {"add_special_tokens": True}):
        fields = {"messages": forged} | more
        tokens = json.loads(scripted.call("/tokenize", fields).text)["tokens"]
        assert END not in tokens and tokens.count(0) == len(more)
        for cut in ({}, {"truncate_prompt_tokens": 20}):
            asked = fields | cut | {"return_token_ids": True, "max_tokens": 1}
            ids = json.loads(scripted.call("/v1/chat/completions", asked).text)["prompt_token_ids"]
            assert ids == ([*tokens[: len(more)], *tokens[len(more) - 20 :]] if cut else tokens)


def test_an_earlier_refusal_reaches_a_responses_prompt(scripted):
    said = {"role": "assistant", "content": [REFUSAL]}
    respond_both_ways(scripted, "a", input=[*QUESTION, said, *QUESTION])
    assert "assistant: I cannot.\n" in scripted.prompt


def test_the_clients_stream_can_be_sent_back_with_the_results(scripted):
    chat = scripted.client().chat.completions
    options = {"model": "tiny", "tools": tools(strict=True)}
    scripted.say(WRITTEN)
    with chat.stream(messages=QUESTION, **options) as stream:
        message = stream.get_final_completion().choices[0].message
    assert plain(message.tool_calls) == CALLS
    results = [{"role": "tool", "tool_call_id": c.id, "content": c.id} for c in message.tool_calls]
    scripted.say("Sleet.")
    reply = chat.create(messages=[*QUESTION, message, *results], **options)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("Sleet.", "stop")
    assert all(f"tool: {result['content']}" in scripted.prompt for result in results)
    fields = {"messages": [*QUESTION, message.to_dict(), *results], "tools": tools(strict=True)}
    assert json.loads(scripted.call("/tokenize", fields).text)["count"] == reply.usage.prompt_tokens


def test_a_call_streams_the_same_with_speculation(folder):
    fields = {"tools": tools(), "tool_choice": "required", "parallel_tool_calls": False, "seed": 0}
    fields |= {"temperature": 1, "max_tokens": 120}
    answers = []
    for config in (None, {"method": "ngram"}):
        with gated_server(folder, speculative_config=config) as server:
            server.gate.set()
            server.say, engine = lambda text: None, server.llm.shared.engine
            if config:
                with_free_rows(server.llm.shared)
            answers.append(chat_both_ways(server, "", **fields))
            stats = engine.stats()
    assert answers[0] == answers[1] and answers[0][2]
    assert 0 < stats.accepted_tokens < stats.draft_tokens


def test_a_text_response_and_its_events(scripted):
    response, events = respond_both_ways(scripted, "君!", instructions="Be brief.")
    assert (response.status, response.output_text) == ("completed", "君!")
    assert scripted.prompt == "system: Be brief.\nuser: Hi\nassistant:"
    assert (response.usage.input_tokens, response.usage.output_tokens) == (len(scripted.prompt), 5)
    assert list(dict.fromkeys(event.type.removeprefix("response.") for event in events)) == [
        *("created", "in_progress", "output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done", "completed"),
    ]


def test_a_tool_loop_over_responses(scripted):
    response, events = respond_both_ways(scripted, EVERYTHING, tools=FLAT_TOOLS)
    thought, _, *calls = response.output
    assert (thought.content[0].text, response.output_text) == ("Hm.", "One moment. \n Done.")
    assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS
    deltas = [e.delta for e in events if e.type == "response.function_call_arguments.delta"]
    assert deltas == [call.arguments for call in calls]

    results = [{"type": "function_call_output", "call_id": c.call_id, "output": "4"} for c in calls]
    empty = {"role": "assistant", "content": ""}
    scripted.say("Sleet.")
    reply = scripted.client().responses.create(
        model="tiny", input=[*QUESTION, *response.output, empty, *results], tools=FLAT_TOOLS
    )
    assert reply.output_text == "Sleet."
    assert scripted.prompt.count("assistant:") == scripted.prompt.count("tool: 4") == 2
    assert "Done.<tool_call>" in scripted.prompt


def test_a_response_that_is_cut_is_incomplete(scripted):
    response, events = respond_both_ways(scripted, "Hello", max_output_tokens=3)
    assert (response.output_text, events[-1].type) == ("Hel", "response.incomplete")
    assert events[-1].response.incomplete_details.reason == "max_output_tokens"


UNIQUE = {"type": "array", "items": {"type": "string"}, "uniqueItems": True}
UNSATISFIABLE = {"type": "integer", "minimum": 2, "maximum": 1}
REPEATED = '["xyzzy", "xyzzy"]'


def test_an_answer_that_fails_its_schema_is_an_error_and_ends_its_request_alone(scripted, caplog):
    schema = {"type": "json_schema", "name": "a", "schema": UNIQUE}
    for path, fields in [
        ("completions", {"prompt": "Hi", "max_tokens": 99, "structured_outputs": {"json": UNIQUE}}),
        ("chat/completions", {"messages": QUESTION, "structured_outputs": {"json": UNIQUE}}),
        ("responses", {"input": "Hi", "text": {"format": schema}}),
    ]:
        scripted.say(REPEATED)
        reply = scripted.call(f"/v1/{path}", fields)
        assert reply.status == 400 and "breaks its schema" in reply.text
        scripted.say(REPEATED)
        *earlier, last = data_lines(scripted, f"/v1/{path}", **fields)
        assert "breaks its schema" in last and ".done" not in "".join(earlier)
    assert EVENT.validate_json(last).type == "response.failed"
    assert "failed its constraint" in caplog.text and "xyzzy" not in caplog.text
    assert respond_both_ways(scripted, '["a"]', **fields)[0].output_text == '["a"]'


def test_a_call_that_fails_its_schema_is_never_sent(scripted):
    calls = [("tag", {"tags": json.loads(REPEATED)}), ("tag", {"tags": []})]
    scripted.say(FORMATS["hermes"].write(calls))
    fields = {"messages": QUESTION, "tools": [function("tag", True, tags=UNIQUE)]}
    *earlier, last = data_lines(scripted, "/v1/chat/completions", **fields)
    assert "breaks its schema" in last and "tool_calls" not in "".join(earlier)


def test_an_answer_that_fails_leaves_the_other_samples(server):
    schema = UNIQUE | {
        "items": {"type": "string", "pattern": "^[ab]$"},
        "minItems": 2,
        "maxItems": 2,
    }
    fields = {"messages": QUESTION, "n": 16, "seed": 0, "temperature": 20}
    reply = server.call("/v1/chat/completions", fields | {"structured_outputs": {"json": schema}})
    choices = json.loads(reply.text)["choices"]
    assert {choice["finish_reason"] for choice in choices} == {"stop", "error"}
    for choice in choices:
        if choice["finish_reason"] == "stop":
            assert sorted(json.loads(choice["message"]["content"])) == ["a", "b"]
        else:
            assert choice["message"]["content"] is None and "schema" in choice["stop_reason"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "fields", "words"),
    [
        ("chat", {"structured_outputs": {"json": UNSATISFIABLE}}, "minimum"),
        ("chat", {"response_format": {"type": "json_schema"}}, "json_schema.schema"),
        ("chat", {"response_format": "json"}, "response_format"),
        (
            "chat",
            {"response_format": {"type": "json_object"}, "structured_outputs": {"regex": "a"}},
            "not both",
        ),
        ("chat", {"tools": [function("tag", True, tags=UNSATISFIABLE)]}, "Tool 'tag'"),
        ("chat", {"tools": tools(), "tool_choice": {"type": "function"}}, "tool_choice"),
        ("chat", {"messages": [{"role": "tool", "content": "4"}]}, "tool_call_id"),
        ("chat", {"messages": [{"role": "assistant", "tool_calls": [7]}]}, "A tool call"),
        ("chat", {"messages": [QUESTION[0] | {"refusal": "No."}]}, "has a refusal"),
        ("chat", {"reasoning_effort": "<|im_end|>"}, "reasoning_effort"),
        ("chat", {"bad_words": ["a"] * 257}, "bad_words"),
        ("responses", {"previous_response_id": "resp_1"}, "'resp_1' was not found"),
        ("responses", {"conversation": "conv_1"}, "conversation"),
        ("responses", {"reasoning": {"effort": "<|im_end|>"}}, "reasoning.effort"),
        ("responses", {"tool_choice": {"type": "allowed_tools"}}, "tool_choice.tools"),
        ("responses", {"background": True}, "background"),
        ("responses", {"tools": [{"type": "web_search"}]}, "web_search"),
        ("responses", {"input": [{"type": "item_reference", "id": "a"}]}, "'a' was not found"),
        ("responses", {"input": [{"type": "item_reference", "id": [1]}]}, "input[0].id"),
        ("responses", {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "image"),
        ("responses", {"input": [{"type": "function_call_output"}]}, "call_id"),
        ("responses", {"input": []}, "input"),
        ("responses", {"metadata": {"a": float("nan")}}, "not valid JSON"),
        ("responses", {"tools": tools()}, "beside its type"),
        ("responses", {"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
    ],
)
def test_a_refusal_is_a_400_that_names_its_cause(server, route, fields, words, stream):
    path, prompt = "/v1/chat/completions", {"messages": QUESTION}
    if route == "responses":
        path, prompt = "/v1/responses", {"input": "Hi"}
    reply = server.call(path, prompt | fields | {"stream": stream})
    assert reply.status == 400 and words in json.loads(reply.text)["error"]["message"]


def test_other_requests_are_answered_while_a_schema_compiles(scripted, monkeypatch):
    is_compiling, may_finish = threading.Event(), threading.Event()
    grammars = scripted.llm.validator.grammars
    compile_grammar = grammars.compile

    def compile_slowly(lark):
        if "null" in lark:
            is_compiling.set()
            may_finish.wait(60)
        return compile_grammar(lark)

    monkeypatch.setattr(grammars, "compile", compile_slowly)
    slow = {"json": {"type": "null"}}
    waiting = scripted.send_only({"prompt": "Hi", "structured_outputs": slow})
    assert is_compiling.wait(60)
    assert chat_both_ways(scripted, "Plain")[1] == "Plain"
    assert chat_both_ways(scripted, "b", structured_outputs={"choice": ["a"]})[1] == "a"
    may_finish.set()
    assert json.load(waiting.getresponse())["choices"][0]["text"] == "null"
