"""`AsyncLLM`, and `LLM` from several threads."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import as_prompt, generate, greedy, harsh_llm
from minipaged import AsyncLLM, BeamSearchParams
from minipaged.parity import reference_greedy
from servers import Gate, wait_until
from tiny import random_ids, tiny_model

PROMPTS = [random_ids(length, seed=length) for length in range(3, 9)]


@pytest.fixture(scope="module")
def model():
    return tiny_model("llama")


@pytest.fixture
def llm(model):
    llm = AsyncLLM(model, device="cpu", skip_tokenizer_init=True, num_blocks=64)
    llm.gate = Gate()
    llm.gate.set()
    llm.shared.engine.listeners.append(llm.gate)
    yield llm
    llm.gate.set()
    llm.close()


async def last(outputs):
    return [output async for output in outputs][-1].outputs[0]


def test_concurrent_tasks_get_hugging_faces_tokens_from_another_thread(llm, model):
    threads = set()
    llm.shared.engine.listeners.append(lambda _: threads.add(threading.current_thread()))

    async def main():
        return await asyncio.gather(*(last(llm.generate(as_prompt(p), greedy(9))) for p in PROMPTS))

    expected = [reference_greedy(model, prompt, 9).token_ids for prompt in PROMPTS]
    for _ in range(2):  # each run has an event loop of its own
        assert [output.token_ids for output in asyncio.run(main())] == expected
    assert len(threads) == 1 and threading.current_thread() not in threads


@pytest.mark.parametrize("is_inside", [True, False])
def test_cancelling_a_task_aborts_its_request(llm, is_inside):
    outputs, has_begun = llm.generate(as_prompt([1]), greedy(600)), asyncio.Event()
    steps = []

    def one_step_only(event):
        steps.append(event)
        if len(steps) == 1:
            llm.gate.clear()

    async def consume():
        async for _ in outputs:
            has_begun.set()
            if not is_inside:
                await asyncio.Event().wait()

    async def main():
        task = asyncio.create_task(consume())
        await has_begun.wait()
        assert llm.stats().used_blocks == 1
        task.cancel()
        await asyncio.wait([task])
        llm.gate.set()
        wait_until(lambda: llm.stats().used_blocks == 0)

    llm.shared.engine.listeners.append(one_step_only)
    asyncio.run(main())
    assert len(steps) <= 2


def test_abort_ends_the_generator_and_frees_the_id(llm):
    async def main():
        llm.gate.clear()
        task = asyncio.create_task(last(llm.generate(as_prompt([1]), greedy(600), "a")))
        await asyncio.to_thread(wait_until, lambda: llm.stats().waiting)
        with pytest.raises(ValueError, match="in use"):
            await last(llm.generate(as_prompt([1]), greedy(1), "a"))
        asyncio.get_running_loop().call_soon(llm.gate.set)
        await llm.abort("a")
        await llm.abort("unknown")
        assert (await task).finish_reason == "abort" and llm.stats().used_blocks == 0
        assert (await last(llm.generate(as_prompt([1]), greedy(2), "a"))).finish_reason == "length"

        task = asyncio.create_task(last(llm.generate(as_prompt([1]), greedy(600), "early")))
        await asyncio.sleep(0)  # it is being tokenised
        await llm.abort("early")
        assert (await task).finish_reason == "abort"

    asyncio.run(main())


def test_one_bad_request_raises_alone_and_a_closed_engine_says_so(llm):
    async def main():
        broken = greedy(5, logits_processors=[lambda ids, scores: 1 / 0])
        calls = [(as_prompt([1]), broken), (as_prompt([]), None), (as_prompt([1]), greedy(5))]
        each = [last(llm.generate(*call)) for call in calls]
        failed, refused, fine = await asyncio.gather(*each, return_exceptions=True)
        assert (type(failed), type(refused)) == (ZeroDivisionError, ValueError)
        assert len(fine.token_ids) == 5
        async with llm:
            pass
        with pytest.raises(RuntimeError, match="closed"):
            await last(llm.generate(as_prompt([1])))

    asyncio.run(main())


def test_a_failure_to_load_reaches_the_caller(tmp_path):
    with pytest.raises(ValueError, match=r"no config\.json"):
        AsyncLLM(tmp_path)


def test_threads_share_the_steps_of_one_llm(tiny_folder):
    llm = harsh_llm(tiny_folder, block_size=4, num_blocks=40)
    calls = [
        lambda: generate(llm, "one", greedy(60)).text,
        lambda: generate(llm, "another", greedy(50)).text,
        lambda: "".join(llm.stream("a third", greedy(55))),
        lambda: llm.beam_search("beams", BeamSearchParams(beam_width=2, max_tokens=20)),
        llm.reset_prefix_cache,
    ]
    expected = [call() for call in calls]
    with ThreadPoolExecutor(10) as threads:
        assert list(threads.map(lambda call: call(), calls * 4)) == expected * 4
    assert max(map(len, llm.steps)) > 4
    assert llm.engine.stats().preemptions > 0 == llm.engine.stats().used_blocks
