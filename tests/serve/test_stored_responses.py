"""What `/v1/responses` remembers, for whom, and how a conversation is put together from it."""

import gc
import json
import tracemalloc
from types import SimpleNamespace

import pytest

from minipaged.serve import limits
from minipaged.serve.intake import Intake
from minipaged.serve.response_store import ResponseStore
from minipaged.serve.responses_history import join_turns, without_oldest_turns
from minipaged.serve.responses_input import ResponseRequest
from minipaged.text.tool_formats import FORMATS
from support.replies import tools
from support.servers import Endpoint, save_tool_model, scripted_server, wait_until

openai = pytest.importorskip("openai")

FLAT_TOOLS = [{"type": "function", **tool["function"]} for tool in tools()]
ROLL = FORMATS["hermes"].write([("roll", {"sides": 6})])


def user(text):
    return {"role": "user", "content": text}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = save_tool_model(tmp_path_factory.mktemp("stored"))
    with scripted_server(folder, max_model_len=1024, reasoning_parser="qwen3") as server:
        yield server


@pytest.fixture(params=["whole", "streamed"])
def respond(request, server):
    def respond(answer, input, **fields):
        server.say(answer)
        create = server.client().responses.create
        if request.param == "whole":
            return create(model="tiny", input=input, **fields)
        return list(create(model="tiny", input=input, stream=True, **fields))[-1].response

    return respond


def assert_is_unknown(caller, response):
    path, item = f"/v1/responses/{response.id}", {"id": response.output[0].id}
    replies = [
        caller.call(path),
        caller.call(path, method="DELETE"),
        caller.call("/v1/responses", {"input": "Hi", "previous_response_id": response.id}),
        caller.call("/v1/responses", {"input": [item | {"type": "item_reference"}]}),
    ]
    assert [reply.status for reply in replies] == [404, 404, 400, 400]
    errors = [json.loads(reply.text)["error"] for reply in replies]
    assert all("Send the whole conversation" in error["message"] for error in errors)
    assert errors[2]["code"] == "previous_response_not_found"


def test_a_chain_of_responses_is_one_conversation_without_the_old_instructions(server, respond):
    first = respond("君", "A question that fills a block", instructions="Old.")
    second = respond("Two.", "Second", previous_response_id=first.id, instructions="Old.")
    assert second.previous_response_id == first.id and second.store
    assert second.usage.input_tokens_details.cached_tokens >= 48
    respond("", "A branch", previous_response_id=first.id)
    server.client().responses.delete(first.id)
    respond("", "Third", previous_response_id=second.id, instructions="New.")
    assert server.prompt == (
        "system: New.\nuser: A question that fills a block\nassistant: 君\n"
        "user: Second\nassistant: Two.\nuser: Third\nassistant:"
    )


def test_ids_give_the_prompt_that_the_items_themselves_give(server, respond):
    first = respond(f"<think>Hm.</think>Wait.{ROLL}", "Roll", tools=FLAT_TOOLS)
    assert [item.type for item in first.output] == ["reasoning", "message", "function_call"]
    result = {"type": "function_call_output", "call_id": first.output[2].call_id, "output": "4"}
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    prompts = set()
    for fields in [
        {"input": [user("Roll"), *first.output, result]},
        {"input": [user("Roll"), *references, result]},
        {"input": [user("Roll"), *({"id": item.id} for item in first.output), result]},
        {"input": [result], "previous_response_id": first.id},
    ]:
        respond("Four.", tools=FLAT_TOOLS, **fields)
        prompts.add(server.prompt)
    assert len(prompts) == 1 and "Wait.<tool_call>" in server.prompt


def test_a_response_can_be_fetched_until_it_is_deleted(server, respond):
    response = respond("Yes 🦊", "Hi", metadata={"a": "b"})
    assert server.client().responses.retrieve(response.id).to_dict() == response.to_dict()
    owner, path = Endpoint(server.url, "none"), f"/v1/responses/{response.id}"
    assert owner.call(f"{path}?stream=true").status == 400
    assert json.loads(owner.call(path, method="DELETE").text)["deleted"]
    assert_is_unknown(owner, response)


def test_store_false_keeps_nothing(server, respond):
    size = server.store.size
    response = respond("Yes", "Hi", store=False)
    assert server.store.size == size and response.store is False
    assert_is_unknown(Endpoint(server.url, "none"), response)


def test_another_credential_finds_nothing(server, respond):
    response = respond("Yes", "Hi")
    for key in ("other", ""):
        assert_is_unknown(Endpoint(server.url, key), response)
    assert server.client().responses.retrieve(response.id).output_text == "Yes"


def test_the_least_recently_used_is_forgotten(server, respond, monkeypatch):
    size = server.store.size
    oldest = respond("Yes", "Hi")
    monkeypatch.setattr(limits, "STORED_BYTES", (server.store.size - size) * 5 // 2)
    unused = respond("Yes", "Hi")
    respond("Yes", [{"id": oldest.output[0].id}, user("Hi")], store=False)
    newest = respond("Yes", "Hi")
    assert_is_unknown(Endpoint(server.url, "none"), unused)
    assert all(server.client().responses.retrieve(each.id) for each in (oldest, newest))


@pytest.mark.parametrize("length", [0, 20_000])
def test_the_memory_that_is_really_taken_stays_within_the_bound(monkeypatch, length):
    monkeypatch.setattr(limits, "STORED_BYTES", 500_000)
    store = ResponseStore()
    tracemalloc.start()
    for number in range(2000):
        items = [{"id": f"msg_{number:030}{i}", "text": "a" * length} for i in range(3)]
        store.add(f"{number:064}", b"[]", {"id": f"resp_{number:032}", "output": items})
    full = tracemalloc.get_traced_memory()[0]
    del store
    taken = full - tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert 100_000 < taken <= 500_000


def test_a_few_ids_cannot_stand_for_a_huge_prompt(server, respond, monkeypatch):
    item = respond("a" * 500, "Hi").output[0]
    monkeypatch.setattr(limits, "BODY_BYTES", 10_000)
    with pytest.raises(openai.BadRequestError, match="hold over 10,000 bytes"):
        respond("", [{"id": item.id}] * 20)


def test_a_stream_that_was_stopped_can_be_referred_to(server):
    steps, engine = [], server.llm.shared.engine

    def pause_at_the_fifth_step(_):
        steps.append(None)
        if len(steps) == 5:
            server.gate.clear()

    engine.listeners.append(pause_at_the_fifth_step)
    server.say("a" * 500)
    responses = server.client().responses
    with responses.create(model="tiny", input="Hi", stream=True) as stream:
        response_id = next(stream).response.id
        item_id = next(e.item_id for e in stream if e.type == "response.output_text.delta")
    wait_until(lambda: not server.llm._live)
    engine.listeners.remove(pause_at_the_fifth_step)
    server.gate.set()
    stopped = responses.retrieve(response_id)
    assert stopped.status == "cancelled" and 0 < len(stopped.output_text) <= 5
    responses.create(model="tiny", input=[{"id": item_id}, user("Hi")], max_output_tokens=1)
    assert server.prompt.startswith(f"assistant: {stopped.output_text}\n")


def test_without_a_caller_nothing_is_stored(server):
    intake = Intake(server.llm.validator, ["tiny"], None)
    answer = intake.response(ResponseRequest.from_fields({"input": "Hi", "store": True}))
    answer.results = {"a": output_so_far("Yes", "stop")}
    assert answer.whole()["store"] is False and intake.store.size == 0


def output_so_far(text, finish_reason=None):
    output = SimpleNamespace(text=text, token_ids=[], finish_reason=finish_reason)
    counts = {"prompt_token_ids": [], "num_cached_tokens": 0}
    return SimpleNamespace(outputs=[output], finished=bool(finish_reason), **counts)


def test_a_streamed_piece_does_not_copy_the_text_before_it(server):
    asked = ResponseRequest.from_fields({"input": "Hi", "stream": True})
    answer = Intake(server.llm.validator, ["tiny"], None).response(asked)
    answer._parser.feed = lambda text, _: SimpleNamespace(reasoning="", content=text, tool_calls=[])
    before, after = output_so_far("a" * 10**6), output_so_far("a" * 10**6 + "b")
    answer.events(before)
    gc.collect()
    tracemalloc.start()
    assert b'"delta": "b"' in answer.events(after)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**5


def test_a_conversation_with_truncation_goes_on_for_ever(server, respond):
    fields, previous = {"instructions": "Be brief.", "truncation": "auto"}, None
    for number in range(8):
        previous = respond("Yes.", str(number) * 200, previous_response_id=previous, **fields).id
    turns = "assistant: Yes.\n".join(f"user: {str(number) * 200}\n" for number in (5, 6, 7))
    assert server.prompt == f"system: Be brief.\n{turns}assistant:"
    respond("", "8" * 200, previous_response_id=previous, max_output_tokens=5, **fields)
    assert server.prompt.count("user:") == 4
    for too_long in [{"input": "x" * 400}, {"input": "x" * 2000} | fields]:
        with pytest.raises(openai.BadRequestError, match="prompt is too long"):
            respond("", previous_response_id=previous, **too_long)
    respond("", [user("x" * 100_000), user("Hi")], truncation="auto")
    assert server.prompt == "user: Hi\nassistant:"


def test_a_stored_turns_system_message_is_dropped_with_the_turn(server, respond):
    whole, previous = [{"role": "system", "content": "Opening."}], None
    for number in range(6):
        turn = [{"role": "developer", "content": str(number) * 100}, user("x" * 150)]
        whole += turn
        respond("Yes.", whole, truncation="auto", store=False)
        expected = server.prompt
        items = turn if previous else whole
        previous = respond("Yes.", items, previous_response_id=previous, truncation="auto").id
        assert server.prompt == expected
        whole.append({"role": "assistant", "content": "Yes."})
    assert expected.startswith("system: Opening.") and "3" * 100 not in expected


def test_a_thought_can_be_left_out(server, respond):
    shown = respond("<think>Hm.</think>Yes.", "Hi")
    hidden = respond("<think>Hm.</think>Yes.", "Hi", extra_body={"include_reasoning": False})
    assert hidden.output_text == "Yes." and hidden.usage.output_tokens_details.reasoning_tokens
    assert hidden.usage.output_tokens_details == shown.usage.output_tokens_details
    assert "Hm." not in server.client().responses.retrieve(hidden.id).to_json() + hidden.to_json()


@pytest.mark.parametrize(
    ("room", "kept"),
    [(10, "SuatadUaua"), (9, "SdUaua"), (5, "Sua"), (0, "Sua")],
)
def test_truncation_drops_whole_turns(room, kept):
    roles = {"s": "system", "d": "developer", "u": "user", "a": "assistant", "t": "tool"}
    history = [{"role": roles[letter.lower()], "content": letter} for letter in "SuatadUaua"]
    left = without_oldest_turns(history, lambda kept: sum("content" in m for m in kept) <= room)
    assert "".join(message["content"] for message in join_turns(None, left)) == kept


def test_reasoning_items_stay_with_the_turn_that_follows_them():
    parts = [("reasoning", "A"), ("reasoning", "B"), ("content", "x")]
    parts += [("reasoning", "C"), ("content", "y")]
    turns = join_turns(None, [{"role": "assistant", key: text} for key, text in parts])
    assert [(turn["reasoning"], turn["content"]) for turn in turns] == [("A\nB", "x"), ("C", "y")]
