"""Servers and routers as child processes, on loopback, for as long as a `with` block lasts."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from minipaged.bench.url import open_url

START_SECONDS = 600

# docs/scaling.md explains each.
ROUTER_FLAGS = [
    *("--policy", "cache_aware"),
    *("--balance-abs-threshold", "1", "--balance-rel-threshold", "1.0"),
    *("--cb-failure-threshold", "2", "--cb-timeout-duration-secs", "5"),
    *("--health-check-interval-secs", "2", "--worker-startup-check-interval", "1"),
]


class Running(NamedTuple):
    url: str
    process: subprocess.Popen[bytes]
    log: Path


def replica(model: Any, *flags: Any, **environment: str) -> AbstractContextManager[Running]:
    return http_process([sys.executable, "-m", "minipaged", "serve", model, *flags], environment)


def router(urls: list[str]) -> AbstractContextManager[Running]:
    folders = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    if not (program := shutil.which("vllm-router", path=folders)):
        raise ValueError('This needs vllm-router. In the clone: pip install ".[router]"')
    metrics = ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
    return http_process([program, *ROUTER_FLAGS, *metrics, "--worker-urls", *urls], {})


@contextmanager
def http_process(command: list[Any], environment: dict[str, str]) -> Iterator[Running]:
    """For any program that takes --host and --port, and answers /health when it is ready."""
    port = free_port()
    url, arguments = f"http://127.0.0.1:{port}", [*command, "--host", "127.0.0.1", "--port", port]
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "wb") as log:
        process = subprocess.Popen(
            [*map(str, arguments)], env=os.environ | environment, stdout=log, stderr=log
        )
        try:
            deadline = time.monotonic() + START_SECONDS
            while not _is_healthy(url):
                if process.poll() is not None or time.monotonic() > deadline:
                    ending = Path(log.name).read_text(errors="replace")[-1000:]
                    raise ValueError(f"{command[0]} did not start: {ending}")
                time.sleep(0.1)
            yield Running(url, process, Path(log.name))
        finally:
            process.kill()
            process.wait()


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _is_healthy(url: str) -> bool:
    with suppress(OSError), open_url(urllib.request.Request(f"{url}/health"), timeout=5):
        return True
    return False
