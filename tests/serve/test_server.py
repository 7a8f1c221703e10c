"""A real server process, driven by the official client."""

import json
import re
import signal
import socket

import pytest
import torch

from minipaged import SamplingParams
from minipaged.config import DEFAULT_MODEL
from minipaged.parity import load_reference, reference_greedy
from support.commands import invoke
from support.harness import ROOT, generate, greedy, harsh_llm
from support.servers import Endpoint, gated_server, server_process, wait_until

openai = pytest.importorskip("openai")

QUESTION = [{"role": "user", "content": "鬱蒼とした森🦊?"}]
SECRET = "a prompt that must stay out of the log"


@pytest.fixture(scope="module")
def server(tiny_folder):
    with server_process(tiny_folder, "--num-blocks", 2048, key="sesame") as server:
        yield server
        assert "Traceback" not in server.log.read_text() and SECRET not in server.log.read_text()


@pytest.fixture(scope="module")
def llm(tiny_folder):
    return harsh_llm(tiny_folder)


@pytest.fixture(scope="module")
def complete(server):
    return lambda **fields: server.client().completions.create(model="tiny", **fields)


@pytest.fixture(scope="module")
def chat(server):
    return lambda **fields: server.client().chat.completions.create(model="tiny", **fields)


def test_greedy_output_is_hugging_faces(complete, llm, tiny_folder):
    prompt = llm.get_tokenizer().encode(SECRET)
    expected = reference_greedy(load_reference(str(tiny_folder)), prompt, 16).token_ids
    for given in (SECRET, prompt):  # the model's generation config is greedy
        (choice,) = complete(prompt=given, extra_body={"return_token_ids": True}).choices
        assert (choice.token_ids, choice.finish_reason) == (expected, "length")


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0},
        {"temperature": 1.3, "top_p": 0.9, "seed": 5, "n": 3},
        {"temperature": 1, "seed": 1, "stop": ["a", "e"], "n": 4, "frequency_penalty": 0.5},
        {"temperature": 1, "seed": 2, "stop": "Z", "logit_bias": {59: 6}},
    ],
)
def test_streamed_equals_unstreamed_equals_the_library(complete, chat, llm, fields):
    fields, prompts = fields | {"max_tokens": 60}, ["Hello", "君達は"]

    def expect(results):
        return [(o.text, o.finish_reason) for result in results for o in result.outputs]

    def join(chunks, text_of):
        texts, reasons = {}, {}
        for (choice,) in (chunk.choices for chunk in chunks):
            assert choice.index not in reasons, "nothing follows a finish reason"
            texts[choice.index] = texts.get(choice.index, "") + text_of(choice)
            reasons |= {choice.index: choice.finish_reason} if choice.finish_reason else {}
        return [(texts[index], reasons[index]) for index in range(len(texts))]

    expected = expect(llm.generate(prompts, SamplingParams(**fields)))
    assert ("stop" in fields) == any(reason == "stop" for _, reason in expected)
    whole = complete(prompt=prompts, **fields).choices
    assert [(c.index, (c.text, c.finish_reason)) for c in whole] == list(enumerate(expected))
    assert join(complete(prompt=prompts, stream=True, **fields), lambda c: c.text) == expected

    expected = expect(llm.chat(QUESTION, SamplingParams(**fields)))
    whole = chat(messages=QUESTION, **fields).choices
    assert [(choice.message.content, choice.finish_reason) for choice in whole] == expected
    assert (
        join(chat(messages=QUESTION, stream=True, **fields), lambda c: c.delta.content) == expected
    )


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_prompt_logprobs_as_evaluation_harnesses_ask(complete, llm, tiny_folder, max_tokens):
    texts = ["Paging is a way to manage memory", "君は"]
    prompts = [llm.get_tokenizer().encode(text) for text in texts]
    for given in (prompts, texts):
        reply = complete(prompt=given, echo=True, logprobs=1, max_tokens=max_tokens, temperature=0)
        assert reply.usage.completion_tokens == 2 * max_tokens
        for prompt, choice in zip(prompts, reply.choices, strict=True):
            with torch.no_grad():
                logits = load_reference(str(tiny_folder))(torch.tensor([prompt])).logits[0, :-1]
            expected, ours = logits.log_softmax(-1), choice.logprobs
            assert {len(column) for _, column in ours} == {len(prompt) + max_tokens}
            assert ours.token_logprobs[0] is ours.top_logprobs[0] is None
            own = expected[range(len(prompt) - 1), prompt[1:]].tolist()
            assert ours.token_logprobs[1 : len(prompt)] == pytest.approx(own, abs=1e-3)
            best = [max(row.values()) for row in ours.top_logprobs[1 : len(prompt)]]
            assert best == pytest.approx(expected.max(-1).values.tolist(), abs=1e-3)
    assert choice.text.startswith("君は") and (max_tokens or choice.text == "君は")
    assert ours.text_offset == [0, 0, 0, 0, 1, 1, 1, 2][: 7 + max_tokens]


def test_logprobs_streamed_and_whole(chat, complete, llm):
    fields = {"max_tokens": 20, "temperature": 2, "seed": 3}
    (output,) = llm.chat(QUESTION, SamplingParams(logprobs=3, **fields))[0].outputs
    asked = {"messages": QUESTION, "logprobs": True, "top_logprobs": 3, **fields}
    whole = chat(**asked).choices[0].logprobs.content
    assert whole == [e for c in chat(stream=True, **asked) for e in c.choices[0].logprobs.content]
    assert sum(entry.logprob for entry in whole) == pytest.approx(output.cumulative_logprob)
    assert {len(entry.top_logprobs) for entry in whole} == {3}

    asked = {"prompt": "Hi", "logprobs": 2, "echo": True, **fields}
    chunks = [chunk.choices[0].logprobs for chunk in complete(stream=True, **asked)]
    for name, column in complete(**asked).choices[0].logprobs:
        assert column == [value for chunk in chunks for value in getattr(chunk, name)]


def test_usage_comes_last_and_counts_cached_tokens(server):
    body = {"prompt": "x" * 40, "max_tokens": 3, "n": 2, "stream": True}
    for cached in (0, 32):
        reply = server.call("/v1/completions", body | {"stream_options": {"include_usage": True}})
        *_, last, done, _ = reply.text.split("\n\n")
        assert done == "data: [DONE]" and reply.headers["content-type"].startswith("text/event")
        assert json.loads(last[6:])["choices"] == []
        assert json.loads(last[6:])["usage"] == {
            "prompt_tokens": 41,
            "completion_tokens": 6,
            "total_tokens": 47,
            "prompt_tokens_details": {"cached_tokens": cached},
        }


def test_what_the_official_client_ordinarily_sends(server, chat, llm):
    nothing = {"tools": [], "response_format": {"type": "text"}, "user": "u", "store": False}
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    first = chat(
        messages=[{"role": "developer", "content": "Be brief"}, {"role": "user", "content": parts}],
        max_completion_tokens=7,
        stop=None,
        temperature=2,
        top_p=0,
        extra_body={"chat_template_kwargs": {"speaker": "oracle"}},
        **nothing,
    )
    plain = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "one\ntwo"}]
    (expected,) = llm.chat(plain, greedy(7), chat_template_kwargs={"speaker": "oracle"})
    assert first.choices[0].message.content == expected.outputs[0].text
    assert first.usage.prompt_tokens == len(expected.prompt_token_ids)
    replayed = [*QUESTION, first.choices[0].message.model_dump(), *QUESTION]
    again = chat(messages=replayed, extra_body={"ignore_eos": True})
    assert again.usage.total_tokens == 2048  # a chat has no limit of 16
    with server.client().chat.completions.stream(model="tiny", messages=plain, max_tokens=5) as s:
        assert s.until_done().current_completion_snapshot.choices[0].message.role == "assistant"
    assert [model.id for model in server.client().models.list()] == ["tiny"]
    assert server.client().models.retrieve("tiny").max_model_len == 2048


def test_tokenize_and_detokenize(server, llm):
    tokens = json.loads(server.call("/tokenize", {"prompt": "君a"}).text)["tokens"]
    assert tokens == llm.get_tokenizer().encode("君a")
    assert json.loads(server.call("/detokenize", {"tokens": tokens[1:]}).text) == {"prompt": "君a"}
    count = json.loads(server.call("/tokenize", {"messages": QUESTION}).text)["count"]
    assert count == len(llm.chat(QUESTION, greedy(1))[0].prompt_token_ids)


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
BAD_CHATS = [
    ({"functions": [{"name": "f"}]}, "functions"),
    ({"response_format": {"type": "json_schema", "json_schema": {}}}, "response_format"),
    ({"messages": IMAGE}, "image_url"),
    ({"messages": []}, "messages"),
    ({"messages": [{"role": "tool", "content": "x"}]}, "role"),
    ({"messages": [{"role": "user", "content": 5}]}, "content"),
    ({"messages": [{"role": "user", "content": "x" * 70_000}]}, "too many for a context"),
    ({"logprobs": True, "top_logprobs": 10**6}, "top_logprobs"),
    ({"top_logprobs": 2}, "needs logprobs"),
    ({"logprobs": True, "top_logprobs": 20, "n": 100, "max_tokens": 999}, "logprobs"),
    ({"max_completion_tokens": 0}, "max_tokens"),
    ({"max_tokens": -1}, "For no limit, leave max_tokens out"),
    ({"repeat_penalty": 1.1}, "repeat_penalty is not supported. Use repetition_penalty."),
    ({"cache_prompt": True}, "cache_salt"),
    ({"guided_json": {}}, "Use structured_outputs."),
    ({"reasoning": {"effort": "low"}}, "Use reasoning_effort."),
    ({"chat_template_kwargs": {"chat_template": "{{ 7 }}"}}, "may not set chat_template"),
    ({"chat_template": "{{ 7 }}"}, "chat_template is not supported"),
]
BAD_COMPLETIONS = [
    ({"prompt": None}, "prompt"),
    ({"prompt": ""}, "empty"),
    ({"prompt": []}, "empty"),
    ({"prompt": ["hi", ""]}, "empty"),
    ({"prompt": [1, "a"]}, "token id"),
    ({"prompt": [263]}, "token id"),
    ({"prompt": {"prompt": "a"}}, "prompt"),
    ({"prompt": "x" * 3000}, "3001 tokens"),
    ({"prompt": "x" * 10**6}, "too many for a context"),
    ({"prompt": ["a"] * 257}, "number of prompts"),
    ({"prompt": ["a"] * 100, "n": 100}, "n times"),
    ({"prompt": "\ud800"}, "JSON"),
    ({"n": 10**9}, "n:"),
    ({"prompt": ["a" * 2000] * 8, "n": 128, "echo": True}, "echoed tokens"),
    ({"best_of": 3}, "best_of"),
    ({"n_predict": 3}, "Use max_tokens."),
    ({"suffix": "end"}, "suffix"),
    ({"temperature": float("nan")}, "temperature"),
    ({"temperature": "hot"}, "temperature"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"stop": ["a"] * 65}, "stop"),
    ({"stop": "a" * 2000}, "stop"),
    ({"logit_bias": {"word": 1}}, "logit_bias"),
    ({"logit_bias": {"263": 1}}, "logit_bias"),
    ({"logit_bias": dict.fromkeys(range(263), float("-inf"))}, "ruled out"),
    ({"stream": "yes"}, "stream"),
]
BAD = [
    *[("/v1/chat/completions", {"messages": QUESTION} | b, 400, words) for b, words in BAD_CHATS],
    *[("/v1/completions", {"prompt": SECRET} | b, 400, words) for b, words in BAD_COMPLETIONS],
    ("/v1/completions", {"prompt": "a", "model": "other"}, 404, "no model 'other'"),
    ("/v1/completions", b"{", 400, "JSON"),
    ("/v1/completions", b"[]", 400, "JSON object"),
    ("/v1/completions", b'{"prompt": ' + b"[" * 100_000, 400, "JSON"),
    ("/v1/completions", None, 405, "Method Not Allowed. This server has POST /v1/completions"),
    ("/v1/embeddings", {}, 404, "Not Found. This server has POST /v1/completions, POST /v1/chat/"),
    ("/v1/messages", {}, 404, "GET /v1/models, "),
    ("/v1/conversations", {}, 404, "POST /v1/responses, GET /v1/responses/{response_id}"),
    ("/v1/responses", {"input": "a", "max_tokens": 1}, 400, "Use max_output_tokens."),
    ("/v1/responses", {"messages": QUESTION}, 400, "Use input."),
    ("/tokenize", {}, 400, "either"),
    ("/detokenize", {"tokens": [-1]}, 400, "token id"),
]


@pytest.mark.parametrize(("path", "body", "status", "words"), BAD, ids=[case[3] for case in BAD])
def test_a_refusal_names_its_cause_in_openais_shape(server, path, body, status, words):
    reply = server.call(path, body)
    error = json.loads(reply.text)["error"]
    assert (reply.status, set(error)) == (status, {"message", "type", "param", "code"})
    assert words in error["message"]


@pytest.mark.parametrize("is_chunked", [False, True])
def test_a_huge_body_is_refused_before_it_has_arrived(server, is_chunked):
    framing = "Transfer-Encoding: chunked" if is_chunked else f"Content-Length: {10**10}"
    head = (
        f"POST /tokenize HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer sesame\r\n{framing}\r\n\r\n"
    )
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection:
        connection.sendall(head.encode() + (b"fffffff\r\n" + b" " * (2**22 + 1)) * is_chunked)
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_only_health_and_the_empty_page_need_no_key(server):
    stranger = Endpoint(server.url, key="wrong")
    assert stranger.call("/health").status == stranger.call("/").status == 200
    assert "tiny" not in stranger.call("/").text
    paths = ["/v1/models", "/metrics", "/pool", "/tokenize", "/detokenize", "/v1/completions", "/x"]
    assert {stranger.call(path).status for path in paths} == {401}
    with pytest.raises(openai.AuthenticationError):
        stranger.client().chat.completions.create(model="tiny", messages=QUESTION)


def test_metrics_count_what_happened(server, complete):
    names = {
        "prompt_tokens_total": 2 * 34,
        "generation_tokens_total": 2 * 2 * 5,
        "prefix_cache_hits_total": 32,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 2 * 2 * 4,
        "num_preemptions_total": 0,
    }
    before = {name: server.metric(name) for name in names}
    complete(prompt=["m" * 33] * 2, n=2, max_tokens=5)
    assert {name: server.metric(name) - before[name] for name in names} == names
    for name in ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"):
        assert server.metric(name) == 0


def test_a_client_that_stops_reading_stalls_nobody(server, complete):
    body = {"prompt": "a", "max_tokens": 600, "n": 16, "stream": True, "logprobs": 20}
    before = server.metric("generation_tokens_total")
    deaf = server.send_only(body)  # about 5 MB, more than the sockets hold
    wait_until(lambda: server.metric("generation_tokens_total") == before + 16 * 600, 120)
    assert complete(prompt="b", max_tokens=2).usage.completion_tokens == 2
    assert server.metric("kv_cache_usage_perc") == 0
    lines = deaf.getresponse().read().split(b"\n\n")[:-2]
    tokens = [json.loads(line[6:])["choices"][0]["logprobs"]["tokens"] for line in lines]
    assert sum(map(len, tokens)) == 16 * 600


def test_bench_loads_a_url(server, tmp_path, monkeypatch):
    flags = ["--url", server.url, "--requests", 6, "--request-rate", 50, "--json", tmp_path / "r"]
    monkeypatch.setenv("MINIPAGED_API_KEY", "sesame")
    run = invoke("bench", *flags)
    assert run.exit_code == 0 and "99th percentile" in run.stdout
    (result,) = json.loads((tmp_path / "r").read_text())["workloads"]["mixed"]
    assert result["output_tokens"] == result["tokens_asked"] > 6 == result["requests"]
    assert 0 < result["first_token_ms"][0] <= result["first_token_ms"][1]
    monkeypatch.delenv("MINIPAGED_API_KEY")
    with pytest.raises(ValueError, match="401"):
        invoke("bench", *flags)


@pytest.mark.parametrize(
    ("flags", "problem"),
    [([], "Cannot listen"), (["--api-key", ""], "API key"), (["--chat-template", "x"], "Jinja")],
)
def test_a_bad_start_fails_before_any_model_loads(server, flags, problem):
    with pytest.raises(ValueError, match=problem):
        invoke("serve", "/no/such/model", "--port", server.port, *flags)


@pytest.mark.posix
def test_own_defaults_template_and_names_and_a_drain_on_sigterm(tiny_folder, tmp_path, llm):
    for path in tiny_folder.iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())
    config = {"do_sample": True, "temperature": 0.7, "top_k": 5, "max_new_tokens": 16}
    (tmp_path / "generation_config.json").write_text(json.dumps(config))
    (tmp_path / "mine.jinja").write_text("{{ bos_token }}{{ messages[0].content }}!", "utf-16")
    flags = "--chat-template", tmp_path / "mine.jinja", "--served-model-name", "second"
    with server_process(tmp_path, *flags, "--allowed-hosts", "Mine.example") as server:
        names = ["mine.example", "other.example"]
        assert [server.call("/", headers={"Host": name}).status for name in names] == [200, 400]
        assert [model.id for model in server.client().models.list()] == ["tiny", "second"]
        chat = server.client().chat.completions.create
        asked = {"model": "second", "messages": [{"role": "user", "content": "Hi"}], "seed": 4}
        params = SamplingParams(temperature=0.7, top_k=5, max_tokens=16, seed=4)
        assert chat(**asked).choices[0].message.content == generate(llm, "Hi!", params).text
        # 16 is also the default of SamplingParams, which a chat does not take.
        assert chat(**asked, extra_body={"ignore_eos": True}).usage.completion_tokens == 16

        stream = chat(**asked, stream=True, n=4, max_tokens=2000, extra_body={"ignore_eos": True})
        next(stream)
        server.process.send_signal(signal.SIGTERM)
        assert [chunk.choices[0].finish_reason for chunk in stream].count("length") == 4
        assert server.process.wait(60) == 0


@pytest.mark.posix
def test_past_the_shutdown_timeout_clients_get_an_error(tiny_folder):
    with server_process(tiny_folder, "--shutdown-timeout", 0, "--max-num-seqs", 1) as server:
        waiting = server.send_only({"prompt": "a", "n": 128, "max_tokens": 2000})
        wait_until(lambda: server.metric("num_requests_running"))
        server.process.send_signal(signal.SIGTERM)
        assert waiting.getresponse().status == 503
        assert server.process.wait(60) == 0 and "Traceback" not in server.log.read_text()


@pytest.mark.hub
def test_the_examples_in_the_docs_run(capsys):
    pages = [
        (ROOT / f"docs/{name}.md").read_text("utf-8") for name in ("serving", "structured-output")
    ]
    example = "".join(re.findall(r"```python\n(.*?)```", "".join(pages), re.S))
    example = example.replace("-1.7B-", "-135M-")
    as_served = {"name": DEFAULT_MODEL, "speculative_config": {"method": "ngram"}}
    with gated_server(DEFAULT_MODEL, **as_served) as server:
        server.gate.set()
        exec(example.replace("http://127.0.0.1:8000", server.url), {"__name__": "example"})
    printed = capsys.readouterr().out
    assert "Tokyo" in printed and "Rome" in printed and printed.count("name='Maria' age=34") == 2
