"""Many clients for a long time, some of them rude."""

import json
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from minipaged import SamplingParams
from support.harness import harsh_llm
from support.servers import gated_server, logged_tracebacks, server_process, wait_until

pytest.importorskip("fastapi")

MALFORMED = [b"{", b"\xff", b'{"prompt": [-1]}', b'{"prompt": "a", "n": 0}', b'{"tools": [1]}']


@pytest.fixture(scope="module")
def cases(tiny_folder):
    rng, llm, cases = random.Random(0), harsh_llm(tiny_folder), []
    for seed in range(40):
        prompt = "a common opening, " * rng.randint(0, 3) + str(rng.getrandbits(80))
        fields = {"seed": seed, "temperature": seed % 2, "max_tokens": rng.randint(1, 40)}
        fields["n"] = rng.choice([1, 1, 3])
        (result,) = llm.generate(prompt, SamplingParams(**fields), use_tqdm=False)
        body = {"prompt": prompt, "return_token_ids": True, **fields}
        cases.append((body, [output.token_ids for output in result.outputs]))
    return cases


def visit(server, cases, number):
    rng = random.Random(number)
    body, expected = rng.choice(cases)
    body = body | {"stream": rng.random() < 0.5}
    if number % 10 == 0:
        assert server.call("/v1/completions", rng.choice(MALFORMED)).status == 400
        return "malformed"
    if number % 10 == 1:
        connection = server.send_only(body | {"max_tokens": 500})
        if body["stream"] and rng.random() < 0.7:
            connection.getresponse().readline()
        connection.close()
        return "left"
    reply = server.call("/v1/completions", body)
    if reply.status == 429:
        return "refused"
    assert reply.status == 200
    events = (
        [line[6:] for line in reply.text.split("\n\n")[:-2]] if body["stream"] else [reply.text]
    )
    tokens = [[] for _ in expected]
    for choice in (choice for event in events for choice in json.loads(event)["choices"]):
        tokens[choice["index"]] += choice["token_ids"]
    assert tokens == expected
    return "answered"


def crowd(server, cases, numbers):
    with ThreadPoolExecutor(64) as clients:
        outcomes = Counter(clients.map(lambda number: visit(server, cases, number), numbers))
    wait_until(lambda: server.metric("kv_cache_usage_perc") == 0)
    assert server.metric("num_requests_running") == server.metric("num_requests_waiting") == 0
    return outcomes


@pytest.mark.parametrize("requests", [500, pytest.param(5000, marks=pytest.mark.soak)])
def test_no_5xx_no_hang_no_wrong_token_and_no_leak(tiny_folder, cases, requests):
    fifth = requests // 5
    with server_process(tiny_folder, "--num-blocks", 64) as server:
        outcomes, megabytes = Counter(), []
        for first in range(0, requests, fifth):
            outcomes += crowd(server, cases, range(first, first + fifth))
            megabytes.append(psutil.Process(server.process.pid).memory_info().rss / 1e6)
        print(
            dict(outcomes), f"{server.metric('num_preemptions_total'):.0f} preemptions", megabytes
        )
        assert outcomes == {"answered": 4 * fifth, "left": fifth / 2, "malformed": fifth / 2}
        assert server.metric("num_preemptions_total") > 0
        assert "Traceback" not in server.log.read_text()
        assert megabytes[-1] - megabytes[1] < 8


def test_at_ten_times_capacity_everyone_gets_an_answer_or_429(tiny_folder, cases, caplog):
    room = {"max_num_seqs": 3, "max_num_queued_reqs": 3}
    with gated_server(tiny_folder, speculative_config={"method": "ngram"}, **room) as server:
        server.gate.set()
        outcomes = crowd(server, cases, range(400))
    assert logged_tracebacks(caplog) == []
    assert outcomes["answered"] + outcomes["refused"] == 320
    assert min(outcomes["answered"], outcomes["refused"]) >= 6
