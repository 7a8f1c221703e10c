"""The fields that clients and benchmarks written for vLLM or OpenAI send."""

import json

import pytest
from tokenizers import processors

from minipaged.text.token_texts import token_bytes
from support.harness import drain, generate, greedy, harsh_llm
from support.servers import gated_server
from support.tiny import byte_tokenizer

HELLO = [{"role": "user", "content": "Hi"}]
TEXT = "a prompt of more than two blocks of sixteen"
ROUTES = [("completions", {"prompt": TEXT}), ("chat/completions", {"messages": HELLO})]


@pytest.fixture(scope="module")
def server(tiny_folder):
    with gated_server(tiny_folder, num_blocks=16) as server:
        server.gate.set()
        yield server


@pytest.fixture(scope="module")
def llm(tiny_folder):
    return harsh_llm(tiny_folder)


@pytest.fixture(scope="module")
def post(server):
    def post(route, status=200, **fields):
        limit = {"max_output_tokens" if route == "responses" else "max_tokens": 4}
        reply = server.call(f"/v1/{route}", limit | fields)
        assert reply.status == status, reply.text
        if fields.get("stream") and status == 200:
            return [json.loads(line[6:]) for line in reply.text.split("\n\n")[:-2]]
        return json.loads(reply.text)

    return post


def about_prompt(reply):
    """Where vLLM puts it."""
    return reply if reply["object"].startswith("chat") else reply["choices"][0]


@pytest.mark.parametrize("length", [300, 3000, 100_000])
@pytest.mark.parametrize("route", ["completions", "chat/completions", "responses"])
def test_a_prompt_that_is_too_long_has_openais_code_and_words(post, route, length):
    field = {"completions": "prompt", "responses": "input"}.get(route, "messages")
    prompt = [{"role": "user", "content": "x" * length}] if field != "prompt" else "x" * length
    error = post(route, 400, stream=True, **{field: prompt})["error"]
    assert error["code"] == "context_length_exceeded"
    assert error["message"].startswith("This model's maximum context length is 256 tokens")
    assert "prompt is too long" in error["message"]


@pytest.mark.parametrize("size", [{"num_blocks": 4}, {"kv_cache_memory_bytes": 4 * 16 * 384}])
def test_the_length_that_is_advertised_is_served(tiny_folder, size):
    with gated_server(tiny_folder, **{"num_blocks": None} | size) as server:
        server.gate.set()
        (card,) = json.loads(server.call("/v1/models").text)["data"]
        tokenized = json.loads(server.call("/tokenize", {"prompt": "a"}).text)
        assert card["max_model_len"] == tokenized["max_model_len"] == 64
        assert server.call("/v1/completions", {"prompt": [5] * 63}).status == 200
        refusal = server.call("/v1/completions", {"prompt": [5] * 64}).text
        assert f"(--{next(iter(size)).replace('_', '-')})" in refusal


def test_the_bytes_of_chat_logprobs_join_into_a_character(post):
    fox = {"structured_outputs": {"choice": ["🦊é"]}, "max_tokens": 6}
    reply = post("chat/completions", messages=HELLO, logprobs=True, top_logprobs=20, **fox)
    entries = reply["choices"][0]["logprobs"]["content"]
    assert [entry["bytes"] for entry in entries] == [[byte] for byte in "🦊é".encode()]
    assert len({bytes(each["bytes"]) for each in entries[0]["top_logprobs"]}) == 20


@pytest.mark.hub
def test_the_bytes_of_real_tokens():
    from transformers import AutoTokenizer

    tokenizer, text = AutoTokenizer.from_pretrained("distilbert/distilgpt2"), " 🦊 鬱蒼 \ufffd café"
    assert b"".join(token_bytes(tokenizer, i) for i in tokenizer.encode(text)) == text.encode()


def test_a_chat_ends_at_the_tokenizers_end_token_and_a_completion_does_not(post):
    ends = [post(route, **prompt, logit_bias={"1": 100})["choices"][0] for route, prompt in ROUTES]
    assert [choice["finish_reason"] for choice in ends] == ["length", "stop"]


def test_a_replayed_message_may_have_keys_of_its_own(post):
    def prompt_of(message, status=200):
        messages = [*HELLO, {"role": "assistant", "content": "Yo"} | message, *HELLO]
        return post("chat/completions", status, messages=messages, return_token_ids=True)

    extras = {
        "provider_specific_fields": {"refusal": None},
        "id": "m1",
        "images": [],
        "audio": None,
    }
    assert prompt_of(extras)["prompt_token_ids"] == prompt_of({})["prompt_token_ids"]
    call = {"id": "c", "type": "function", "function": {"name": "roll", "arguments": "{}"}}
    calls = [call | {"index": 0, "provider_specific_fields": {}}]
    assert prompt_of({"tool_calls": calls})["prompt_token_ids"]
    assert "prefix is not supported" in prompt_of({"prefix": True}, 400)["error"]["message"]
    assert "toolCalls" in prompt_of({"toolCalls": [call]}, 400)["error"]["message"]
    post("chat/completions", 400, messages=[{"role": "assistant", "text": "Yo"}])
    post("chat/completions", 400, messages=[HELLO[0] | {"images": ["..."]}])


@pytest.mark.parametrize(("route", "prompt"), ROUTES)
def test_labels_are_accepted_and_a_priority_is_not(post, route, prompt):
    labels = {"store": True, "echo": False, "priority": 0, "request_id": "mine"}
    labels |= {"prompt_cache_options": {"mode": "implicit"}, "verbosity": "low"}
    labels |= {"prediction": {"type": "content", "content": "Hello"}}
    assert post(route, **prompt, **labels)["choices"] == post(route, **prompt)["choices"]
    assert post(route, 400, **prompt, priority=1)["error"]["param"] == "priority"


def test_the_labels_and_hints_of_a_response_are_accepted(post):
    labels = {"client_metadata": {"turn": "1"}, "max_tool_calls": 1, "text": {"verbosity": "low"}}
    labels |= {"reasoning": {"summary": "detailed"}, "background": False, "truncation": "auto"}
    first, second = (post("responses", input="Hi", **fields)["output"] for fields in (labels, {}))
    assert first[0]["content"] == second[0]["content"]


@pytest.mark.parametrize(("route", "prompt"), ROUTES)
def test_usage_in_every_chunk(post, route, prompt):
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = post(
        route, **prompt, stream=True, stream_options=options, return_token_ids=True
    )
    so_far = 0
    for chunk in chunks:
        so_far += len(chunk["choices"][0]["token_ids"])
        assert chunk["usage"]["completion_tokens"] == so_far
    assert so_far == 4 and last["usage"] == chunks[-1]["usage"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("route", "prompt"), ROUTES)
def test_the_prompts_token_ids_and_logprobs(post, llm, route, prompt, stream):
    asked = {"prompt_logprobs": 2, "return_token_ids": True, "stream": stream}
    reply = post(route, **prompt, **asked, allowed_token_ids=[70])
    first, *later = reply if stream else [reply]
    run = llm.generate if route == "completions" else llm.chat
    (expected,) = run(*prompt.values(), greedy(1, prompt_logprobs=2))
    rows = [row and {str(i): vars(e) for i, e in row.items()} for row in expected.prompt_logprobs]
    assert about_prompt(first)["prompt_token_ids"] == expected.prompt_token_ids
    assert about_prompt(first)["prompt_logprobs"] == rows
    assert not any("prompt_token_ids" in about_prompt(chunk) for chunk in later)
    assert set(first["choices"][0]["token_ids"]) == {70}


def test_echo_and_prompt_logprobs_each_get_their_own_number(post):
    asked = {"prompt": "ab", "echo": True, "logprobs": 1}
    (alone,), (both,) = (
        post("completions", **asked, prompt_logprobs=n)["choices"] for n in (None, 9)
    )
    assert both["logprobs"] == alone["logprobs"] and len(both["prompt_logprobs"][1]) >= 9


@pytest.mark.parametrize(("route", "prompt"), ROUTES)
def test_special_tokens_and_truncation(post, route, prompt):
    def ids(**fields):
        reply = post(route, **prompt | fields, return_token_ids=True)
        return about_prompt(reply)["prompt_token_ids"]

    whole = ids()
    assert ids(add_special_tokens=True) == [0, *ids(add_special_tokens=False)]
    assert whole == ids(add_special_tokens=route == "completions") == ids(truncate_prompt_tokens=99)
    assert ids(truncate_prompt_tokens=5) == [0, *whole[-4:]]
    assert ids(truncate_prompt_tokens=5, truncation_side="right") == whole[:5]
    huge = "x" * 100_000 + TEXT
    long = {"prompt": huge} if "prompt" in prompt else {"messages": [HELLO[0] | {"content": huge}]}
    assert (
        len(kept := ids(**long, truncate_prompt_tokens=-1)) == 256 - 4 and kept[-9:] == whole[-9:]
    )
    assert kept[0] == 0
    post(route, 400, **prompt, truncate_prompt_tokens=0)
    post(route, 400, **prompt, truncate_prompt_tokens=1)
    post(route, 400, **prompt, truncate_prompt_tokens=-1, max_tokens=256)
    room = 16 if route == "completions" else 256 // 4
    assert len(ids(**long, truncate_prompt_tokens=-1, max_tokens=None)) == 256 - room


def test_a_truncated_prompt_is_answered_and_echoed_as_it_was_cut(post, llm):
    (choice,) = post("completions", prompt=TEXT, truncate_prompt_tokens=8, echo=True)["choices"]
    assert choice["text"] == "sixteen" + generate(llm, "sixteen", greedy(4)).text


@pytest.mark.parametrize(("given", "kept"), [([0, 5, 6, 7], [0, 7]), ([4, 5, 6, 7], [6, 7])])
def test_truncated_token_ids_keep_a_start_token_only_if_they_had_one(post, given, kept):
    reply = post("completions", prompt=given, truncate_prompt_tokens=2, return_token_ids=True)
    assert about_prompt(reply)["prompt_token_ids"] == kept


@pytest.mark.parametrize("length", [50, 100_000])
@pytest.mark.parametrize(("ending", "is_kept"), [("", True), ("<s>assistant", False)])
def test_a_start_token_that_only_the_template_writes(
    server, post, monkeypatch, length, ending, is_kept
):
    """One that opens every turn is no start token. Kept, it would make "system" a role."""
    tokenizer = server.llm.get_tokenizer()
    monkeypatch.setattr(tokenizer.backend_tokenizer, "post_processor", processors.Sequence([]))
    monkeypatch.setattr(tokenizer, "chat_template", "<s>user {{ messages[0].content }}" + ending)
    messages = [{"role": "user", "content": "x" * length + "system"}]
    expected = tokenizer.encode("<s>system" if is_kept else f"xsystem{ending}")
    fields = {"truncate_prompt_tokens": len(expected), "return_token_ids": True}
    assert post("chat/completions", messages=messages, **fields)["prompt_token_ids"] == expected


@pytest.mark.parametrize(("route", "prompt"), [*ROUTES, ("responses", {"input": "Hi"})])
def test_on_a_greedy_model_a_setting_that_needs_sampling_turns_it_on(post, route, prompt):
    def answer(**fields):
        limit = "max_output_tokens" if route == "responses" else "max_tokens"
        reply = post(route, **prompt, **fields, **{limit: 40})
        return reply.get("choices") or reply["output"][0]["content"]

    sampling = {"seed": 1, "top_p": 0.9} | ({} if route == "responses" else {"n": 3})
    assert answer(**sampling) == answer(**sampling, temperature=1)
    assert answer(**sampling) != answer(**sampling, temperature=0)
    assert answer(n=1, top_p=1, top_k=-1, min_p=0) == answer() == answer(temperature=0)


def test_a_salt_holds_for_forks_and_for_a_draft_models_cache(tiny_folder):
    llm = harsh_llm(tiny_folder, speculative_config={"model": tiny_folder}, block_size=4)
    draft = llm.engine.speculator.proposers[-1]
    draft.pass_time = lambda _: 0.0  # so that it is always worth asking
    llm.engine.add_request("a", {"prompt": TEXT, "cache_salt": "mine"}, greedy(40, n=2))
    drain(llm.engine)
    for blocks in (llm.engine.scheduler.blocks, draft.blocks):
        assert {key.salt for key in blocks.cache._by_key} == {"mine"}


def test_the_generation_configs_stop_strings_apply_unless_a_request_has_its_own(tiny_folder):
    def text(**fields):
        body = {"prompt": "Hi", "max_tokens": 4, "logit_bias": {str(letter): 100}, **fields}
        return json.loads(server.call("/v1/completions", body).text)["choices"][0]["text"]

    letter = byte_tokenizer().convert_tokens_to_ids("z")
    with gated_server(tiny_folder, override_generation_config={"stop_strings": ["zz"]}) as server:
        server.gate.set()
        assert (text(), text(stop="a")) == ("", "zzzz")


def test_a_short_request_overrules_the_generation_configs_least_length(tiny_folder):
    with gated_server(tiny_folder, override_generation_config={"min_new_tokens": 5}) as server:
        server.gate.set()
        reply = server.call("/v1/completions", {"prompt": "Hi", "max_tokens": 1})
        assert json.loads(reply.text)["usage"]["completion_tokens"] == 1
