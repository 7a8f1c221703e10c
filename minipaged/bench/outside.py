"""Peers in other processes: OpenVINO in its own environment, and any server at a URL."""

import json
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from minipaged.bench.systems import Generate, Setup
from minipaged.bench.url import Server
from minipaged.bench.workloads import Job
from minipaged_kernels.machine import usable_cores


class TextAnswer(list[int]):
    """A server's answer: its text, and as many zeros as it had tokens."""

    text = ""


@contextmanager
def openvino(setup: Setup, jobs: list[Job]) -> Iterator[Generate]:
    def read_reply() -> Any:
        assert process.stdout is not None
        if not (line := process.stdout.readline()):
            raise ValueError("OpenVINO stopped. Its own error is above.")
        return json.loads(line)

    def generate(jobs: list[Job], deadline: float) -> list[list[int]]:
        print(json.dumps(jobs), file=process.stdin, flush=True)
        return read_reply()

    given, script = setup.openvino, Path(__file__).with_name("openvino_peer.py")
    arguments = [given["model"], str(usable_cores()), given.get("settings", "{}")]
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    # Isolated, so that neither our folder nor our PYTHONPATH shadows its packages.
    with subprocess.Popen([given["python"], "-I", script, *arguments], **pipes) as process:
        read_reply()  # it says when it is ready
        yield generate


@contextmanager
def server(url: str) -> Iterator[Generate]:
    def generate(jobs: list[Job], deadline: float) -> list[list[int]]:
        answers: list[list[int]] = []
        for stream in client.stream_all(jobs, rate=None, seed=0):
            if stream.status != 200:
                raise ValueError(f"{url} failed a request: {stream.text}")
            answer = TextAnswer([0] * stream.tokens)
            answer.text = stream.text
            answers.append(answer)
        return answers

    client = Server(url)
    yield generate
