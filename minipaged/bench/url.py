"""Loading any OpenAI-compatible server with streamed completions."""

import functools
import http.client
import json
import random
import time
import urllib.error
import urllib.parse
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from minipaged.bench.workloads import Job

SILENCE_SECONDS = 900  # a request that hears nothing for so long has failed


def open_url(request: urllib.request.Request, timeout: float) -> Any:
    """A proxy from the environment is for other machines, never for this one."""
    is_local = urllib.parse.urlsplit(request.full_url).hostname in ("127.0.0.1", "::1", "localhost")
    return _opener(is_local).open(request, timeout=timeout)


@functools.cache
def _opener(is_direct: bool) -> urllib.request.OpenerDirector:
    return urllib.request.build_opener(urllib.request.ProxyHandler({} if is_direct else None))


class Streamed(NamedTuple):
    status: int  # 0 if the connection or the stream broke
    sent: float
    heard: list[float]  # when each piece came
    tokens: int = 0
    text: str = ""  # the answer, or what went wrong


@dataclass(frozen=True)
class LoadResult:
    requests: int
    refused: int  # with 429
    failed: int
    first_failure: str | None
    output_tokens: int
    pieces: int  # in which they came; the times between tokens are those between pieces
    tokens_asked: int  # by the requests that were answered
    seconds: float
    tokens_per_second: float
    requests_per_second: float
    first_token_ms: list[float] | None  # the median and the 99th percentile
    between_tokens_ms: list[float] | None

    def __str__(self) -> str:
        answered = self.requests - self.refused - self.failed
        lines = [
            f"{answered} of {self.requests} answered in {self.seconds:.1f} s; "
            f"{self.refused} refused with 429, {self.failed} failed.",
            f"Throughput:     {self.tokens_per_second:,.1f} tokens/s, "
            f"{self.requests_per_second:.2f} requests/s",
        ]
        times = {"First token:": self.first_token_ms, "Between tokens:": self.between_tokens_ms}
        for name, ms in times.items():
            if ms:
                lines.append(f"{name:<16}median {ms[0]:,.0f} ms, 99th percentile {ms[1]:,.0f} ms")
        if self.output_tokens != self.tokens_asked:
            lines.append(
                f"It sent {self.output_tokens:,} of the {self.tokens_asked:,} tokens asked."
            )
        if self.pieces < 0.9 * self.output_tokens:
            lines.append(f"They came in {self.pieces:,} pieces, so some gaps span several tokens.")
        if self.first_failure:
            lines.append(f"The first failure: {self.first_failure}")
        return "\n".join(lines)


class Server:
    def __init__(self, url: str, api_key: str | None = None, model: str | None = None) -> None:
        if not url.startswith(("http://", "https://")):
            raise ValueError(f"--url must begin with http:// or https://, unlike {url!r}.")
        self.base, self.api_key = url.rstrip("/").removesuffix("/v1"), api_key
        try:
            self.model = model or json.load(self._open("/v1/models", timeout=30))["data"][0]["id"]
        except (OSError, ValueError, LookupError, TypeError, http.client.HTTPException) as error:
            raise ValueError(
                f"Cannot get a model's name from {self.base}/v1/models: {error}"
            ) from None

    def load(self, jobs: list[Job], rate: float | None = None, seed: int = 0) -> LoadResult:
        return summarise(jobs, self.stream_all(jobs, rate, seed))

    def stream_all(self, jobs: list[Job], rate: float | None, seed: int) -> list[Streamed]:
        """Poisson arrivals at `rate` a second, or all at once. Nobody waits for an answer first."""
        rng, due, futures = random.Random(seed), time.perf_counter(), []
        with ThreadPoolExecutor(len(jobs)) as threads:
            for job in jobs:
                time.sleep(max(0, due - time.perf_counter()))
                futures.append(threads.submit(self.stream, job))
                due += rng.expovariate(rate) if rate else 0
        return [future.result() for future in futures]

    def stream(self, job: Job, **sampling: Any) -> Streamed:
        body = {
            "model": self.model,
            "prompt": job.prompt,
            "max_tokens": job.output_length,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
            **sampling,
        }
        sent, heard, text, tokens, reason = time.perf_counter(), [], "", None, None
        try:
            with self._open("/v1/completions", body) as response:
                for line in response:
                    if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                        event = json.loads(line[5:])
                        if "error" in event:
                            raise ValueError(event["error"])
                        if event["choices"]:
                            heard.append(time.perf_counter())
                            text += event["choices"][0]["text"]
                            reason = event["choices"][0].get("finish_reason") or reason
                        tokens = (event.get("usage") or {}).get("completion_tokens", tokens)
            if not reason:
                raise ValueError("The stream ended with no finish_reason.")
        except urllib.error.HTTPError as error:
            return Streamed(error.code, sent, [], text=f"{error.code} {error.read(300)!r}")
        except (OSError, ValueError, LookupError, TypeError, http.client.HTTPException) as error:
            return Streamed(0, sent, [], text=repr(error)[:300])
        return Streamed(200, sent, heard, len(heard) if tokens is None else tokens, text)

    def _open(self, path: str, body: Any = None, timeout: float = SILENCE_SECONDS) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.base + path, data)
        request.add_header("Content-Type", "application/json")
        if self.api_key:
            request.add_unredirected_header("Authorization", f"Bearer {self.api_key}")
        return open_url(request, timeout)


def summarise(jobs: list[Job], streams: list[Streamed]) -> LoadResult:
    answered = [stream for stream in streams if stream.status == 200]
    failures = [stream.text for stream in streams if stream.status not in (200, 429)]
    start = min(stream.sent for stream in streams)
    end = max(max([stream.sent, *stream.heard]) for stream in streams)
    seconds = max(end - start, 1e-9)  # a lone request that failed took no time
    tokens = sum(stream.tokens for stream in answered)
    pairs = zip(jobs, streams, strict=True)
    return LoadResult(
        requests=len(jobs),
        refused=len(jobs) - len(answered) - len(failures),
        failed=len(failures),
        first_failure=failures[0] if failures else None,
        output_tokens=tokens,
        pieces=sum(len(stream.heard) for stream in answered),
        tokens_asked=sum(job.output_length for job, stream in pairs if stream.status == 200),
        seconds=seconds,
        tokens_per_second=tokens / seconds,
        requests_per_second=len(answered) / seconds,
        first_token_ms=_percentiles([stream.heard[0] - stream.sent for stream in answered]),
        between_tokens_ms=_percentiles([b - a for s in answered for a, b in pairwise(s.heard)]),
    )


def _percentiles(seconds: list[float]) -> list[float] | None:
    return (1000 * np.percentile(seconds, [50, 99])).tolist() if seconds else None
