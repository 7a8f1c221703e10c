"""`AsyncLLM`, and `LLM` from several threads."""

import asyncio
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import torch

from minipaged import AsyncLLM, BeamSearchParams
from minipaged.parity import reference_greedy
from support.harness import as_prompt, forcing, generate, greedy, harsh_llm
from support.servers import Gate, wait_until
from support.tiny import random_ids, tiny_model

PROMPTS = [random_ids(length, seed=length) for length in range(3, 9)]
FORKED_CALLS = {}  # a child inherits these, as they cannot be pickled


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


def fail_once(monkeypatch, owner, name, error):
    def fail(*_):
        monkeypatch.undo()
        raise error

    monkeypatch.setattr(owner, name, fail)


@pytest.mark.parametrize("error", [MemoryError(), torch.OutOfMemoryError()], ids=repr)
def test_a_failed_forward_pass_fails_only_the_calls_in_it(model, monkeypatch, error):
    llm = AsyncLLM(model, device="cpu", skip_tokenizer_init=True, num_blocks=64, max_num_seqs=1)
    fail_once(monkeypatch, llm.shared.engine.runner, "run", error)

    async def main():
        each = [last(llm.generate(as_prompt(PROMPTS[0]), greedy(4))) for _ in range(3)]
        return await asyncio.gather(*each, return_exceptions=True)

    with closing(llm):
        answers = asyncio.run(main()) + asyncio.run(main())
        assert llm.stats().used_blocks == 0
    expected = reference_greedy(model, PROMPTS[0], 4).token_ids
    assert [a.token_ids for a in answers if a is not error] == [expected] * 5


def test_no_memory_outside_the_forward_pass_does_not_stop_the_engine(llm, monkeypatch):
    fail_once(monkeypatch, llm.shared.engine.scheduler.blocks, "take_moves", MemoryError())
    with pytest.raises(MemoryError):
        asyncio.run(last(llm.generate(as_prompt([1]), greedy(4))))
    assert len(asyncio.run(last(llm.generate(as_prompt([1]), greedy(4)))).token_ids) == 4


def test_a_failure_that_lasts_stops_the_engine(llm, monkeypatch):
    runner = llm.shared.engine.runner

    def lose_the_device(_):
        monkeypatch.setattr(runner, "check_health", lambda: 1 / 0)
        raise OSError

    monkeypatch.setattr(runner, "run", lose_the_device)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="The engine failed: division by zero"):
            asyncio.run(last(llm.generate(as_prompt([1]), greedy(4))))


def test_a_failed_step_reaches_its_own_caller_whoever_ran_it(tiny_folder, monkeypatch):
    llm = harsh_llm(tiny_folder, max_num_seqs=1)
    stream = llm.stream("a", greedy(50, logit_bias={70: 99}))
    next(stream)
    fail_once(monkeypatch, llm.engine.runner, "run", MemoryError())
    assert len(generate(llm, "b", greedy(3)).token_ids) == 3
    with pytest.raises(MemoryError):
        next(stream)


@pytest.mark.parametrize("kind", ["generate", "beam_search"])
def test_a_call_closed_from_another_thread_says_that_it_was_aborted(model, kind):
    llm, gate = harsh_llm(model), Gate()
    llm.engine.listeners.append(gate)
    params = greedy(99) if kind == "generate" else BeamSearchParams(beam_width=3, max_tokens=99)
    with ThreadPoolExecutor(2) as threads:
        calling = threads.submit(getattr(llm, kind), as_prompt([1]), params)
        wait_until(lambda: llm.steps)
        closed = threads.submit(llm.close)
        wait_until(lambda: llm._shared._commands)
        gate.set()
        (result,), _ = calling.result(60), closed.result(60)
    if kind == "generate":
        assert [(len(o.token_ids), o.finish_reason) for o in result.outputs] == [(1, "abort")]
    else:
        assert [(len(s.tokens), s.finish_reason) for s in result.sequences] == [(2, "abort")] * 3


def test_waiting_threads_wake_even_if_cleaning_up_a_failure_fails(model, monkeypatch):
    llm, gate = harsh_llm(model), Gate()
    llm.engine.listeners += [gate, lambda _: 1 / 0]
    with ThreadPoolExecutor(2) as threads:
        stepping = threads.submit(generate, llm, [1], greedy(9))
        wait_until(lambda: llm.steps)
        waiting = threads.submit(generate, llm, [2], greedy(1))
        wait_until(lambda: llm._shared._changed._waiters)
        fail_once(monkeypatch, llm.engine, "abort_request", MemoryError())
        gate.set()
        assert isinstance(stepping.exception(60), MemoryError)
        assert isinstance(waiting.exception(60), ZeroDivisionError)


def test_a_call_that_has_just_ended_runs_no_step_for_others(model, monkeypatch):
    llm = harsh_llm(model)
    step = llm._shared.step
    # As if another thread's step had ended the call just after its caller last looked.
    monkeypatch.setattr(llm._shared, "step", lambda unless: (step(unless), step(unless)))
    generate(llm, [1], greedy(1))
    assert len(llm.steps) == 1


def test_a_processor_that_calls_its_own_engine_gets_an_error(model):
    llm = harsh_llm(model)
    params = greedy(2, logits_processors=[lambda *_: generate(llm, [2], greedy(1))])
    with pytest.raises(RuntimeError, match="cannot run its own engine"):
        generate(llm, [1], params)
    assert not llm.engine.has_unfinished_requests()


@pytest.mark.posix
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("call", ["generate", "step", "load", "async"])
def test_a_forked_child_is_told_to_use_spawn(llm, model, call):
    plain = harsh_llm(model)
    FORKED_CALLS.update(
        generate=lambda: generate(plain, [1] * 20, greedy(2)),
        step=lambda: (plain.engine.add_request("a", as_prompt([1])), plain.engine.step()),
        load=lambda: harsh_llm(model),
        **{"async": lambda: asyncio.run(last(llm.generate(as_prompt([1]), greedy(2))))},
    )
    fork = multiprocessing.get_context("fork")
    with fork.Pool(1) as pool, pytest.raises(RuntimeError, match="spawn"):
        pool.map_async(call_in_child, [call]).get(60)
    assert len(generate(plain, [1], greedy(2)).token_ids) == 2


def call_in_child(name):
    FORKED_CALLS[name]()


def test_a_stream_that_failed_while_unread_still_gives_its_text(tiny_folder):
    llm = harsh_llm(tiny_folder)
    stream = llm.stream("a", greedy(30, logits_processors=[forcing([70] * 9)]))
    text = next(stream)
    generate(llm, "b", greedy(20, ignore_eos=True))  # its steps run the stream into its failure
    with pytest.raises(RuntimeError) as raised:
        for piece in stream:
            text += piece
    assert text == "e" * 9 and isinstance(raised.value.__cause__, StopIteration)


def test_generate_raises_a_processors_own_error_even_if_that_is_stop_iteration(model):
    with pytest.raises(StopIteration):
        generate(harsh_llm(model), [1], greedy(3, logits_processors=[forcing([5])]))
