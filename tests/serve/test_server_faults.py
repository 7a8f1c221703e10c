"""A full server, clients that leave, and an engine that fails. A gate holds the engine still."""

import io
import json
import socket
import sys

import pytest
import torch

from minipaged.bench import url
from minipaged.bench.processes import http_process
from minipaged.bench.workloads import Job
from minipaged.serve import limits
from support.harness import python_environment
from support.servers import Endpoint, gated_server, wait_until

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


def test_every_sample_takes_a_place(tiny_folder):
    with gated_server(tiny_folder, max_num_seqs=2, max_num_queued_reqs=3) as server:
        connection = accepted(server, LONG | {"n": 5})
        assert server.call("/v1/completions", LONG).status == 429
        connection.close()


def test_large_bodies_in_transit_are_bounded_and_block_no_small_one(tiny_folder, monkeypatch):
    monkeypatch.setattr(limits, "UNREAD_BYTES", 100_000)
    large = {"prompt": "a" * 40_000}
    with gated_server(tiny_folder) as server:
        with socket.create_connection(("127.0.0.1", server.port)) as slow:
            slow.sendall(b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\n")
            slow.sendall(b"Content-Length: 99999\r\n\r\n")
            slow.sendall(b" " * 90_000)
            wait_until(lambda: server.call("/tokenize", large).status == 429)
            assert server.call("/tokenize", {"prompt": "a"}).status == 200
        wait_until(lambda: server.call("/tokenize", large).status == 200)


def test_bench_counts_a_stream_that_breaks_off_as_failed(monkeypatch):
    server = url.Server("http://127.0.0.1:1", model="mock")
    cut = b'data: {"choices": [{"text": "a", "finish_reason": null}]}\n\n'
    monkeypatch.setattr(server, "_open", lambda *_: io.BytesIO(cut))
    result = server.load([Job([1], 5)])
    assert (result.failed, result.output_tokens) == (1, 0) and "finish_reason" in str(result)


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
        server.llm.shared.engine.listeners.append(lambda _: 1 / 0)
        server.gate.set()
        with pytest.raises(openai.APIError, match="The engine failed: division by zero"):
            list(stream)
        assert waiting.getresponse().status == 503
        for path, body in [("/health", None), ("/pool", None), ("/v1/completions", LONG)]:
            assert server.call(path, body).status == 503


FAILING_SERVER = """
from minipaged.cli import main
from minipaged.serve.load_log import LoadLog

LoadLog.on_step = lambda self, event: 1 / 0
main()
"""


def test_when_the_engine_fails_the_process_answers_and_exits_with_an_error(tiny_folder):
    command = [sys.executable, "-c", FAILING_SERVER, "serve", tiny_folder, "--device", "cpu"]
    with http_process([*command, "--num-blocks", 128], python_environment()) as running:
        reply = Endpoint(running.url).call("/v1/completions", LONG)
        assert reply.status == 503 and "division by zero" in reply.text
        assert running.process.wait(60) == 2
        assert "ERROR The engine failed." in running.log.read_text()


@pytest.mark.parametrize("fault", [lambda *_: torch.full((1, 263), torch.nan), lambda *_: int("x")])
def test_a_fault_of_the_model_is_500_and_the_server_carries_on(tiny_folder, monkeypatch, fault):
    body = {"prompt": "a", "max_tokens": 2}
    with gated_server(tiny_folder) as server:
        server.gate.set()
        monkeypatch.setattr(server.llm.shared.engine.runner, "logits", fault)
        whole, streamed = (
            server.call("/v1/completions", body | {"stream": s}) for s in (False, True)
        )
        assert whole.status == 500 and "server_error" in whole.text
        assert "server_error" in streamed.text
        monkeypatch.undo()
        assert server.call("/health").status == server.call("/v1/completions", body).status == 200


def test_a_small_request_is_answered_beside_a_large_one(tiny_folder):
    with gated_server(tiny_folder, max_num_seqs=4, max_num_queued_reqs=1024) as server:
        large = accepted(server, LONG | {"prompt": ["a", "b"], "n": 64})
        server.gate.set()
        assert server.call("/v1/completions", {"prompt": "c", "max_tokens": 3}).status == 200
        assert server.metric("request_success_total") == 1
        assert server.metric("num_requests_running") + server.metric("num_requests_waiting") == 128
        large.close()
