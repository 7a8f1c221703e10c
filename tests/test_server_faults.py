"""A full server, clients that leave, and an engine that fails. A gate holds the engine still."""

import json

import pytest

from servers import gated_server, wait_until

openai = pytest.importorskip("openai")

LONG = {"prompt": "a", "max_tokens": 2000}


def accepted(server, body):
    count = len(server.llm._live)
    connection = server.send_only(body)
    wait_until(lambda: len(server.llm._live) > count)
    return connection


@pytest.mark.parametrize("room", [{"max_num_seqs": 2}, {"num_blocks": 2}])
@pytest.mark.parametrize("queue", [0, 2])
def test_a_request_runs_or_waits_or_gets_429(tiny_folder, room, queue):
    body = {"prompt": "a", "max_tokens": 3}
    with gated_server(tiny_folder, max_num_queued_reqs=queue, **room) as server:
        connections = [accepted(server, body) for _ in range(2 + queue)]
        for stream in (False, True):
            reply = server.call("/v1/completions", body | {"stream": stream})
            assert (reply.status, reply.headers["Retry-After"]) == (429, "1")
            assert json.loads(reply.text)["error"]["type"] == "rate_limit_error"
        assert server.call("/health").status == 200
        server.gate.set()
        assert {connection.getresponse().status for connection in connections} == {200}
        # More prompts than the queue holds could otherwise never be served.
        assert server.call("/v1/completions", body | {"prompt": ["a"] * 9}).status == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_takes_every_choice_with_it(tiny_folder, stream):
    with gated_server(tiny_folder, max_num_seqs=3) as server:
        body = LONG | {"n": 3, "stream": stream}
        decoding, queued = accepted(server, body), accepted(server, body | {"prompt": ["b", "c"]})
        server.gate.set()
        wait_until(lambda: server.llm.stats().running >= 3)
        server.gate.clear()
        assert server.metric("kv_cache_usage_perc") > 0
        decoding.close()
        queued.close()
        wait_until(lambda: not server.llm._live)
        server.gate.set()
        wait_until(lambda: server.llm.stats().used_blocks == 0)
        assert server.llm.stats().waiting == 0
        assert "request_success_total{" not in server.call("/metrics").text


def test_when_the_engine_fails_everyone_is_told(tiny_folder):
    with gated_server(tiny_folder, max_num_seqs=1) as server:
        stream = server.client().completions.create(model="tiny", stream=True, **LONG)
        waiting = accepted(server, LONG)
        server.llm.thread.engine.listeners.append(lambda _: 1 / 0)
        server.gate.set()
        with pytest.raises(openai.APIError, match="The engine failed: division by zero"):
            list(stream)
        assert waiting.getresponse().status == 503
        for path, body in [("/health", None), ("/pool", None), ("/v1/completions", LONG)]:
            assert server.call(path, body).status == 503
