"""The real router over two real servers."""

from contextlib import ExitStack

import pytest

from minipaged.bench.processes import ROUTER_FLAGS, router
from support.harness import ROOT
from support.servers import Endpoint, server_process, wait_until
from support.tiny import byte_tokenizer, tiny_model

ENDLESS = {"model": "tiny", "prompt": "always the same", "max_tokens": 60_000, "stream": True}


@pytest.mark.router
def test_overflow_then_queues_then_429_then_failover(tmp_path):
    tiny_model("llama", max_position_embeddings=65_536).save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    small = ["--max-num-seqs", 2, "--max-num-queued-reqs", 2, "--num-blocks", 8192]
    with ExitStack() as stack:
        replicas = [stack.enter_context(server_process(tmp_path, *small)) for _ in range(2)]
        front = Endpoint(stack.enter_context(router([each.url for each in replicas])).url)

        def counts(name):
            return [each.metric(f"num_requests_{name}") for each in replicas]

        def send_four():
            connections = []
            for _ in range(4):
                connections.append(front.send_only(ENDLESS))
                connections.append(connections[-1].getresponse())
                assert connections[-1].status == 200
            return connections

        held = send_four()  # although their prefix is cached on one replica
        wait_until(lambda: (counts("running"), counts("waiting")) == ([2, 2], [0, 0]))
        held += send_four()
        wait_until(lambda: counts("waiting") == [2, 2])
        refusal = front.call("/v1/completions", ENDLESS)
        assert (refusal.status, refusal.headers["Retry-After"]) == (429, "1")
        for connection in held:
            connection.close()
        wait_until(lambda: counts("running") == [0, 0])

        def ask(number, stream):
            messages = [{"role": "user", "content": f"{number}" * 30}]
            create = front.client().chat.completions.create
            reply = create(model="tiny", messages=messages, max_tokens=9, stream=stream)
            if stream:
                return "".join(chunk.choices[0].delta.content for chunk in reply)
            return reply.choices[0].message.content

        before = counts_of_answers(replicas)
        expected = [ask(number, stream=False) for number in range(10)]
        served = [now - then for now, then in zip(counts_of_answers(replicas), before, strict=True)]
        replicas[served.index(max(served))].process.kill()  # the one with their prefixes
        assert [ask(number, stream=number % 2 == 0) for number in range(10)] == expected


def counts_of_answers(replicas):
    return [each.metric("time_to_first_token_seconds_count") for each in replicas]


def test_the_docs_give_the_command_that_is_tested():
    page = (ROOT / "docs" / "scaling.md").read_text("utf-8").replace("\\\n", "")
    assert " ".join(["vllm-router", *ROUTER_FLAGS]) in " ".join(page.split())
