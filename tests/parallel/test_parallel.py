"""A model split over processes. test_shards.py covers every family, without them."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack

import psutil
import pytest
import torch

from minipaged import BeamSearchParams
from minipaged.parallel import ranks
from minipaged.parity import load_reference, reference_beams, reference_greedy
from minipaged_kernels.cpu.jit import thread_count
from support.harness import (
    ROOT,
    as_prompt,
    assert_matches_hf,
    generate,
    greedy,
    harsh_llm,
    python_environment,
)
from support.servers import server_process, wait_until
from support.tiny import random_ids, tiny_model

pytestmark = pytest.mark.posix

PROMPTS = [random_ids(length, seed=length) for length in (9, 14, 3)]


def workers(parent=None):
    children = psutil.Process(parent).children()
    alive = [child for child in children if child.status() != psutil.STATUS_ZOMBIE]
    return [child for child in alive if "minipaged.parallel.worker" in child.cmdline()]


def test_two_ranks_with_uneven_heads_copies_and_swaps():
    sizes = {"num_key_value_heads": 3, "intermediate_size": 101}
    model, threads = (
        tiny_model("llama", attention_bias=True, mlp_bias=True, **sizes),
        torch.get_num_threads(),
    )
    options = {"block_size": 4, "num_blocks": 9, "preemption_mode": "swap"}
    with harsh_llm(model, tensor_parallel_size=2, max_num_batched_tokens=8, **options) as llm:
        assert_matches_hf(llm, model, PROMPTS, 12)
        (found,) = llm.beam_search(as_prompt(PROMPTS[0]), BeamSearchParams(max_tokens=8))
        assert [b.tokens for b in found.sequences] == reference_beams(model, PROMPTS[0], 4, 8)
        stats = llm.engine.stats()
        assert stats.swaps and stats.copies and stats.bytes_per_block == 4 * 2 * 2 * 2 * 12 * 4
        assert torch.get_num_threads() == max(1, min(thread_count(), threads) // 2)
        (worker,) = workers()
        listening = [c for c in worker.net_connections() if c.status == psutil.CONN_LISTEN]
        assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}
    assert workers() == [] and torch.get_num_threads() == threads
    assert (model.config.dtype, model.config.architectures) == (torch.float32, None)


def test_two_ranks_with_a_window_in_some_layers():
    model = tiny_model("qwen2")
    with harsh_llm(model, tensor_parallel_size=2, block_size=4, max_num_batched_tokens=8) as llm:
        assert llm.engine.runner.layout.windows == (None, 11)
        assert_matches_hf(llm, model, PROMPTS, 20)


@pytest.mark.exhaustive
def test_three_ranks_on_the_reference_back_end():
    model = tiny_model("gpt2")
    with harsh_llm(model, tensor_parallel_size=3, attention_backend="reference") as llm:
        assert_matches_hf(llm, model, PROMPTS, 12)


def test_engines_closed_oldest_first_give_back_all_threads():
    threads = min(thread_count(), torch.get_num_threads())
    clean_ups = [ExitStack(), ExitStack()]
    for clean_up in clean_ups:
        ranks._share_cores(2, clean_up)
    assert torch.get_num_threads() == max(1, threads // 4)
    for clean_up in clean_ups:
        clean_up.close()
    assert torch.get_num_threads() == threads


@pytest.mark.hub
def test_distilgpt2():
    name = "distilbert/distilgpt2"
    with harsh_llm(name, tensor_parallel_size=2) as llm:
        texts = ["The history of the printing press begins", "君達は"]
        prompts = [llm.get_tokenizer().encode(text) for text in texts]
        assert_matches_hf(llm, load_reference(name), prompts, 12)
        assert llm.engine.stats().bytes_per_block == 16 * 2 * 6 * 768 * 4 // 2


def test_a_worker_that_never_starts_is_an_error(monkeypatch):
    started, popen = [], subprocess.Popen

    def hang(command, **options):
        started.append(popen([sys.executable, "-c", "import time; time.sleep(600)"], **options))
        return started[-1]

    monkeypatch.setattr(ranks, "START_SECONDS", 0.2)
    monkeypatch.setattr(subprocess, "Popen", hang)
    with pytest.raises(TimeoutError, match="did not start"):
        harsh_llm(tiny_model("llama"), tensor_parallel_size=2)
    assert [worker.poll() for worker in started] == [-signal.SIGKILL]


def test_what_cannot_be_split_is_refused():
    with pytest.raises(ValueError, match="can be from 1 to 2"):
        harsh_llm(tiny_model("llama"), tensor_parallel_size=3)
    with pytest.raises(ValueError, match="our own model definitions"):
        harsh_llm(tiny_model("olmo2"), tensor_parallel_size=2)


@pytest.mark.parametrize("fate", ["kill", pytest.param("suspend", marks=pytest.mark.exhaustive)])
def test_a_rank_lost_in_the_middle_of_a_call_is_an_error(fate):
    def strike(input_ids, scores):
        if input_ids.shape[1] == 4:
            getattr(workers()[0], fate)()
        return scores

    # In int8, since the ranks would refuse to start if a format had not reached the worker.
    with harsh_llm(tiny_model("llama"), tensor_parallel_size=2, quantization="int8") as llm:
        for params in (greedy(9, logits_processors=[strike]), greedy(9)):
            with pytest.raises(ConnectionError, match="has died or stopped answering"):
                generate(llm, [1, 2], params)
    assert workers() == []


@pytest.mark.exhaustive
def test_an_idle_server_notices_a_dead_rank(tiny_folder):
    with server_process(tiny_folder, "--tensor-parallel-size", 2) as server:
        assert server.call("/v1/completions", {"prompt": "a"}).status == 200
        workers(server.process.pid)[0].kill()
        assert server.process.wait(60) == 2


SCRIPT = """
import json, sys
from minipaged import LLM, SamplingParams
llm = LLM(sys.argv[1], tensor_parallel_size=2, num_blocks=64, device="cpu")
for _ in range(int(sys.argv[2])):
    result = llm.generate("Hi", SamplingParams(temperature=0, max_tokens=12), use_tqdm=False)[0]
    print(json.dumps([result.prompt_token_ids, result.outputs[0].token_ids]), flush=True)
"""


def start(stack, *command, **environment):
    process = subprocess.Popen(
        [*map(str, command)],
        env=python_environment() | environment,
        cwd=ROOT,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )
    stack.callback(process.terminate)
    return process


def assert_prints_hugging_faces_tokens(process, folder):
    prompt, answer = json.loads(process.stdout.readline() or pytest.fail(process.stderr.read()))
    assert answer == reference_greedy(load_reference(str(folder)), prompt, 12).token_ids


@pytest.mark.slow
@pytest.mark.parametrize(
    "ending",
    [
        "SIGKILL",
        pytest.param("SIGINT", marks=pytest.mark.exhaustive),
        pytest.param(None, marks=pytest.mark.exhaustive),
    ],
)
def test_no_worker_outlives_a_script(tiny_folder, ending):
    script = "import signal; signal.signal(2, signal.default_int_handler)" + SCRIPT
    with ExitStack() as stack:
        process = start(stack, sys.executable, "-c", script, tiny_folder, 10**6 if ending else 9)
        (worker,) = wait_until(lambda: workers(process.pid))
        assert_prints_hugging_faces_tokens(process, tiny_folder)
        if ending:
            process.send_signal(getattr(signal, ending))
        _, errors = process.communicate(timeout=60)  # the worker holds these pipes too
        assert ending or (process.returncode, "error" in errors.lower()) == (0, False)
        wait_until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


@pytest.fixture
def two_hosts():
    """Two network namespaces, joined by one cable and to nothing else."""
    names = [f"minipaged{os.getpid()}{side}" for side in "ab"]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]]).returncode:
        pytest.skip("needs iproute2, and the right to make network namespaces")
    try:
        ip("netns", "add", names[1])
        ip("-n", names[0], "link", "add", "wire", "type", "veth", "peer", "wire", "netns", names[1])
        for number, name in enumerate(names, 1):
            ip("-n", name, "address", "add", f"10.77.0.{number}/24", "dev", "wire")
            ip("-n", name, "link", "set", "wire", "up")
            ip("-n", name, "link", "set", "lo", "up")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


@pytest.mark.namespaces
@pytest.mark.parametrize("cable_is_cut", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_two_hosts_under_torchrun(two_hosts, tiny_folder, tmp_path, cable_is_cut):
    (tmp_path / "script.py").write_text(SCRIPT)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes", 2]
    script = [tmp_path / "script.py", tiny_folder, 10**6 if cable_is_cut else 1]
    with ExitStack() as stack:
        hosts = [
            start(
                stack,
                *["ip", "netns", "exec", name, *torchrun, "--node-rank", rank],
                *["--master-addr", "10.77.0.1", *script],
                GLOO_SOCKET_IFNAME="wire",
                OMP_NUM_THREADS="1",
            )
            for rank, name in enumerate(two_hosts)
        ]
        assert_prints_hugging_faces_tokens(hosts[0], tiny_folder)
        if cable_is_cut:
            ip("-n", two_hosts[1], "link", "set", "wire", "down")
        for host in hosts:
            _, errors = host.communicate(timeout=90)
            assert (host.returncode != 0) == ("stopped answering" in errors) == cable_is_cut, errors


def test_a_machine_with_no_loopback_address_is_left_to_choose(monkeypatch):
    from minipaged.parallel.group import on_loopback

    monkeypatch.setattr("psutil.net_if_addrs", dict)
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    with on_loopback():
        assert "GLOO_SOCKET_IFNAME" not in os.environ
