"""Servers on loopback: real processes, and ones in this process whose engine can be paused."""

import http.client
import json
import re
import threading
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from types import SimpleNamespace

from minipaged.bench.processes import replica
from minipaged.bench.url import open_url
from support.harness import python_environment
from support.replies import END, TEMPLATES, Script
from support.tiny import byte_tokenizer, tiny_model


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.02)
    return result


class Endpoint:
    def __init__(self, url, key=None):
        self.url, self.key, self.port = url, key, int(url.rsplit(":", 1)[1])
        self.headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}

    def client(self):
        import openai

        key = self.key or "none"
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, timeout=120)

    def call(self, path, body=None, headers=None, method=None):
        """The status, the text and the headers."""
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        try:
            headers = self.headers | (headers or {})
            request = urllib.request.Request(self.url + path, data, headers, method=method)
            response = open_url(request, timeout=120)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            text = response.read().decode()
            return SimpleNamespace(status=response.status, text=text, headers=response.headers)

    def send_only(self, body, path="/v1/completions"):
        """A connection from which nothing has been read."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        connection.request("POST", path, json.dumps(body), self.headers)
        return connection

    def metric(self, name):
        sample = rf"^(?:minipaged:)?{name}(?:{{.*}})? (\S+)$"
        values = re.findall(sample, self.call("/metrics").text, re.M)
        assert values, name
        return sum(map(float, values))


@contextmanager
def server_process(folder, *flags, key=None):
    environment = python_environment() | {"OMP_NUM_THREADS": "1"}  # the clients need a core too
    environment |= {"MINIPAGED_API_KEY": key} if key else {}
    flags = "--device", "cpu", "--served-model-name", "tiny", *flags
    with replica(folder, *flags, **environment) as running:
        server = Endpoint(running.url, key)
        server.process, server.log = running.process, running.log
        yield server


class Gate(threading.Event):
    """A listener that keeps the engine in the middle of a step while the gate is cleared."""

    def __call__(self, event):
        assert self.wait(60)


@contextmanager
def gated_server(folder, origins=(), name="tiny", key=None, hosts=(), **options):
    from minipaged import AsyncLLM
    from minipaged.serve.app import make_app
    from minipaged.serve.intake import Intake
    from minipaged.serve.server import serving_in_background

    llm, gate = AsyncLLM(folder, device="cpu", **{"num_blocks": 512} | options), Gate()
    llm.shared.engine.listeners.append(gate)
    intake = Intake(llm.validator, [name], None)
    app = make_app(llm, intake, key, origins, hosts)
    with serving_in_background(app) as url:
        server = Endpoint(url, key)
        server.llm, server.gate, server.store = llm, gate, intake.store
        try:
            yield server
        finally:
            gate.set()
    llm.close()


def save_tool_model(folder, template="hermes"):
    """A tiny model with one of the templates of `replies.py`."""
    tokenizer = byte_tokenizer()
    tiny_model("llama", eos_token_id=END, max_position_embeddings=2048).save_pretrained(folder)
    tokenizer.chat_template = TEMPLATES[template]
    tokenizer.save_pretrained(folder)
    return folder


@contextmanager
def scripted_server(folder, **options):
    """Its model says whatever was last given to `say`. `prompt` is the last prompt."""
    with gated_server(folder, **options) as server:
        script, engine = Script(), server.llm.shared.engine

        def note_prompt(event):
            server.prompt = engine.branches[event.chunks[0].sequence].request.prompt

        server.say = script.say
        server.llm.validator.default_params.logits_processors = [script]
        engine.listeners.append(note_prompt)
        server.gate.set()
        yield server


def logged_tracebacks(caplog):
    """For a server in this process. It covers the test itself, and may be called after it."""
    return [record for record in caplog.get_records("call") if record.exc_info]
