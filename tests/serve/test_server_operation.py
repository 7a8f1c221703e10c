"""Operating a server: its log, its metrics, other sites' pages, and TLS."""

import http.client
import json
import logging
import re
import shlex
import shutil
import ssl
import subprocess
import sys
import time
from datetime import datetime

import pytest
import torch

from minipaged.bench.processes import free_port
from minipaged.cli import app
from minipaged.serve import load_log
from minipaged.serve.origins import read_origins
from support.harness import python_environment
from support.servers import Endpoint, gated_server, server_process, wait_until

SECRET, KEY, FRIEND = "xyzzy plugh", "sesame", "https://friend.example"
SHORT = {"prompt": SECRET, "max_tokens": 3}
CHAT = {"messages": [{"role": "user", "content": SECRET}]}
BAD_SCHEMA = {"type": "object", "properties": {"a": {"type": SECRET}}, "required": ["a"]}
BAD_TOOL = {"type": "function", "function": {"name": "f", "strict": True, "parameters": BAD_SCHEMA}}


@pytest.fixture(scope="module")
def server(tiny_folder):
    flags = "--num-blocks", 64, "--allowed-origins", f"{FRIEND}/"
    with server_process(tiny_folder, *flags, key=KEY) as server:
        yield server


def entry(server, reply):
    """The one line of log about this reply, as a dict."""
    mark = f" id={reply.headers['X-Request-Id']} "
    (line,) = wait_until(lambda: [x for x in server.log.read_text().splitlines() if mark in x])
    when, level, *fields = shlex.split(line)
    assert abs(datetime.fromisoformat(when).timestamp() - time.time()) < 600
    return {"level": level} | dict(field.split("=", 1) for field in fields)


def send(server, method, path, body=None, **headers):
    """With these headers alone."""
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    connection.request(method, path, body and json.dumps(body), headers)
    reply = connection.getresponse()
    reply.text = reply.read().decode()
    connection.close()
    return reply


@pytest.mark.parametrize("stream", [False, True])
def test_a_line_for_each_request(server, stream):
    reply = server.call("/v1/completions", SHORT | {"n": 2, "stream": stream})
    line = entry(server, reply)
    expected = {"level": "INFO", "route": "/v1/completions", "status": "200", "finish": "length"}
    assert line.items() >= (expected | {"prompt_tokens": "12", "output_tokens": "6"}).items()
    queued, first, total = (float(line[name][:-1]) for name in ("queued", "first_token", "total"))
    assert 0 <= queued <= first <= total and line["response"] in reply.text and "error" not in line


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("completions", {"prompt": SECRET * 200}, "maximum context length is 1024"),
        ("completions", {"prompt": {"text": SECRET}}, "prompt must be a string"),
        ("completions", {"prompt": [1, SECRET]}, "A token id in the prompt must"),
        ("completions", SHORT | {"temperature": SECRET}, "temperature: Input should"),
        ("completions", SHORT | {"structured_outputs": {"regex": f"({SECRET}"}}, "constraint"),
        ("chat/completions", {"messages": [{"role": "user", "content": [SECRET]}]}, "text parts"),
        ("chat/completions", {"messages": [{"role": "user", "content": {SECRET: 1}}]}, "content"),
        ("chat/completions", {"messages": [{"role": SECRET}]}, "role"),
        ("chat/completions", {"messages": SECRET}, "messages"),
        ("responses", {"input": [SECRET]}, "input[0] must be"),
        ("responses", SECRET.encode(), "not valid JSON"),
        ("completions", SHORT | {"model": SECRET}, "There is no model '...'"),
        ("completions", SHORT | {"model": "gpt-4"}, "There is no model 'gpt-4'"),
        ("completions", SHORT | {SECRET: 1}, "... is not supported"),
        ("responses", {"input": [{"type": {"text": f"it's {SECRET}"}}]}, "has the type"),
        ("chat/completions", CHAT | {"tools": [{"type": SECRET}]}, "type must be 'function'"),
        ("chat/completions", CHAT | {"tools": [BAD_TOOL]}, "Tool 'f': The schema is not valid"),
        (f"{KEY}?prompt=xyzzy", {}, "Not Found"),
    ],
    ids=range(18),
)
def test_an_error_is_logged_with_its_cause_and_no_prompt_or_key(server, path, body, cause):
    line = entry(server, server.call(f"/v1/{path}", body))
    assert cause in line["error"] and line["level"] == "WARNING"
    assert not re.search(f"xyzzy|{KEY}", server.log.read_text())


def test_the_log_has_no_id_that_would_open_a_stored_response(server):
    reply = server.call("/v1/responses", {"input": SECRET, "max_output_tokens": 2})
    response = json.loads(reply.text)
    ids, path = [response["id"], response["output"][0]["id"]], f"/v1/responses/{response['id']}"
    assert entry(server, reply)["response"] == response["id"][:13]
    later = [server.call(path), server.call(path, method="DELETE")]
    later.append(server.call("/v1/responses", {"input": [{"id": ids[1]}]}))
    assert [entry(server, each)["status"] for each in later] == ["200", "200", "400"]
    assert not any(each[-24:] in server.log.read_text() for each in ids)


def test_a_clients_text_stays_on_its_line(server):
    forged = '\n2026-01-01T00:00:00.000+00:00 INFO id=forged \u2028\x1b[2J" status=200'
    replies = [
        server.call("/v1/completions", SHORT | {"model": forged, "request_id": forged}),
        server.call("/v1/completions", SHORT | {forged: 1}),
        server.call("/a%0Ab%0D%1B%E2%80%A8%22%20status=200"),
        Endpoint(server.url, key="wrong-key").call("/v1/models"),
    ]
    assert [entry(server, reply)["status"] for reply in replies] == ["404", "400", "404", "401"]
    log = server.log.read_text()
    assert not re.search(r"^2026-01-01|\x1b|\u2028|wrong-key", log, re.M)


def test_a_clients_own_id_comes_back_and_polling_is_not_logged(server):
    health = send(server, "GET", "/health", X_Request_Id="from-a-proxy")
    named = server.call("/v1/completions", {"request_id": "from-the-body", "n": "bad"})
    assert health.headers["X-Request-Id"] == "from-a-proxy"
    assert entry(server, named)["id"] == "from-the-body"
    assert "from-a-proxy" not in server.log.read_text()


def test_refusals_errors_and_time_in_the_queue_are_counted_and_logged(tiny_folder, caplog):
    caplog.set_level(logging.INFO, "minipaged")
    with gated_server(tiny_folder, max_num_seqs=1, max_num_queued_reqs=2) as server:
        connections = []
        for count, length in enumerate((3, 3, 2000), 1):
            connections.append(server.send_only(SHORT | {"max_tokens": length}))
            wait_until(lambda count=count: len(server.llm._live) == count)
        assert server.call("/v1/completions", SHORT).status == 429
        connections.pop().close()
        wait_until(lambda: server.metric("request_aborts_total") == 1)
        time.sleep(0.3)
        server.gate.set()
        assert {connection.getresponse().status for connection in connections} == {200}
        assert server.metric("request_queue_time_seconds_count") == 2
        assert server.metric("request_queue_time_seconds_sum") >= 0.3

        server.llm.shared.engine.runner.logits = lambda *_: torch.full((1, 263), torch.nan)
        replies = [server.call("/v1/completions", SHORT | {"stream": s}) for s in (False, True)]
        wait_until(lambda: server.metric("request_errors_total") == 2)
        assert server.metric("request_refusals_total") == 1
        assert 'status="429"} 1.0' in server.call("/metrics").text
    for reply in replies:
        (line,) = (r for r in caplog.records if reply.headers["X-Request-Id"] in r.getMessage())
        assert line.levelname == "ERROR" and "the logits hold NaN" in line.getMessage()
    assert re.search(r"status=499 .*finish=abort .*The client disconnected", caplog.text)


def test_a_line_of_load_while_busy_and_none_while_idle(tiny_folder, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "minipaged")
    now = [0.0]
    monkeypatch.setattr(load_log, "SECONDS", 4.0)
    for module in (load_log, sys.modules["minipaged.engine.engine"]):  # a step takes one second
        monkeypatch.setattr(module, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    with gated_server(tiny_folder) as server:
        server.gate.set()
        server.llm.shared.engine.listeners.insert(0, lambda _: now.__setitem__(0, now[0] + 1))
        for _ in range(2):
            server.call("/v1/completions", SHORT | {"max_tokens": 9, "n": 3})
            now[0] += 100
    lines = [each.getMessage() for each in caplog.records if each.name == "minipaged.load"]
    assert len(lines) == 4 and lines[:2] == lines[2:]
    assert lines[0].startswith("running=3 waiting=0 kv_cache_usage=")
    assert "prompt_tokens_per_s=3.0 output_tokens_per_s=3.0" in lines[0]
    assert "prompt_tokens_per_s=0.0 output_tokens_per_s=3.0" in lines[1]


def test_a_preflight_needs_no_key_but_an_allowed_origin(server):
    asking = {"Access_Control_Request_Method": "POST"}
    asking |= {"Access_Control_Request_Headers": "authorization,content-type,x-stainless-os"}
    reply = send(server, "OPTIONS", "/v1/chat/completions", Origin=FRIEND, **asking)
    assert (reply.status, reply.headers["Access-Control-Allow-Origin"]) == (200, FRIEND)
    reply = send(server, "OPTIONS", "/v1/chat/completions", Origin=f"{FRIEND}.org", **asking)
    assert reply.status == 403 and "Access-Control-Allow-Origin" not in reply.headers
    assert "--allowed-origins" in entry(server, reply)["error"]
    reply = send(server, "GET", "/v1/models", Origin=FRIEND)  # the page can read why it failed
    assert (reply.status, reply.headers["Access-Control-Allow-Origin"]) == (401, FRIEND)


@pytest.mark.parametrize(
    "kind", ["text/plain", "text/plain; application/json", "application/x-www-form-urlencoded", ""]
)
def test_another_sites_page_cannot_post_but_curl_can(server, kind):
    def status(**origin):
        headers = {"Authorization": f"Bearer {KEY}", "Content_Type": kind}
        return send(server, "POST", "/v1/completions", SHORT, **headers, **origin).status

    assert status(Origin="https://stranger.example") == status(Origin="null") == 403
    assert status() == status(Origin=FRIEND) == status(Origin=server.url) == 200


def test_origins_as_people_write_them():
    given = ['["https://A.example/"]', "http://localhost:3000, https://b.example:443", "*"]
    expected = ["https://a.example", "http://localhost:3000", "https://b.example", "*"]
    assert read_origins(given) == expected
    for bad in ("example.com", "https://example.com/chat", "https://*.example.com", "[oops"):
        with pytest.raises(ValueError, match="--allowed-origins"):
            read_origins([bad])


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (["--ssl-keyfile", __file__], "need --ssl-certfile"),
        (["--ssl-certfile", "absent.pem"], "absent.pem is not a file"),
        (["--ssl-certfile", __file__], "PEM format"),
        (["--ssl-certfile", __file__, "--ssl-ca-certs", __file__], "--ssl-cert-reqs"),
        (["--log-level", "loud"], "--log-level"),
        (["--allowed-hosts", "http://a.example"], "--allowed-hosts"),
        (["--allowed-hosts", "a.example:8000"], "without a port"),
        (["--allowed-hosts", "a.*.example"], "--allowed-hosts"),
    ],
    ids=range(8),
)
def test_a_bad_flag_is_refused_before_any_model_is_read(flags, problem, monkeypatch):
    monkeypatch.setattr("minipaged.cli.serve.start_server_log", lambda level: None)
    with pytest.raises(ValueError, match=problem):
        app(["serve", "/no/such/model", "--port", "0", *flags], standalone_mode=False)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_https_with_a_clients_certificate_and_a_quiet_log(tiny_folder, tmp_path):
    key, certificate, log, port = tmp_path / "key", tmp_path / "cert", tmp_path / "log", free_port()
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -days 1"
    make += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-keyout", key, "-out", certificate], check=True)
    command = [sys.executable, "-m", "minipaged", "serve", tiny_folder, "--device", "cpu"]
    command += ["--port", str(port), "--ssl-keyfile", key, "--ssl-certfile", certificate]
    command += ["--ssl-ca-certs", certificate, "--ssl-cert-reqs", "2", "--log-level", "warning"]
    anonymous, known = (ssl.create_default_context(cafile=certificate) for _ in range(2))
    known.load_cert_chain(certificate, key)

    def status(context, path="/v1/models"):
        connection = http.client.HTTPSConnection("127.0.0.1", port, context=context, timeout=60)
        try:
            connection.request("GET", path, headers={"Host": "any.example"})
            return connection.getresponse().status
        except OSError:
            return None

    with (
        log.open("wb") as file,
        subprocess.Popen(command, env=python_environment(), stderr=file) as run,
    ):
        try:
            assert wait_until(lambda: status(known) or run.poll(), 300) == 200
            assert status(anonymous) is None and status(known, "/absent") == 404
            wait_until(lambda: "status=404" in log.read_text())
        finally:
            run.kill()
    assert "INFO" not in log.read_text()
