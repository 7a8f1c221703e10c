"""Ctrl-C and the garbage collector, on every line that a public call runs."""

import gc
import signal
import sys
import threading
import time
from contextlib import closing, contextmanager

import pytest

from minipaged import BeamSearchParams, SamplingParams
from support.harness import ROOT, generate, greedy, harsh_llm

OUR_CODE = str(ROOT / "minipaged"), str(ROOT / "kernels")
CROWD = SamplingParams(n=2, seed=0, max_tokens=3, repetition_penalty=1.2, prompt_logprobs=0)


def leave_a_stream_early(llm):
    with closing(llm.stream("a", greedy(9, logit_bias={70: 99}))) as pieces:
        next(pieces)


CALLS = {
    "generate": lambda llm: llm.generate(["ab", "ac", "d"], CROWD, use_tqdm=False),
    "chat": lambda llm: llm.chat(
        [{"role": "user", "content": "a"}], greedy(1), chat_template="{{ messages[0].content }}"
    ),
    "beam_search": lambda llm: llm.beam_search("a", BeamSearchParams(beam_width=2, max_tokens=3)),
    "stream": lambda llm: list(llm.stream("a", greedy(2))),
    "closed stream": leave_a_stream_early,
    "reset_prefix_cache": lambda llm: llm.reset_prefix_cache(),
}


@pytest.fixture(autouse=True)
def default_handler():
    # A shell ignores SIGINT for background jobs, and Python then installs no handler.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler


@pytest.fixture
def llm(tiny_folder):
    return harsh_llm(tiny_folder, block_size=2, num_blocks=6, preemption_mode="swap")


@contextmanager
def on_each_line(action):
    """Calls `action(where)` before each line of ours that this thread runs. A line that is reached
    from several callers is several places."""

    def trace(frame, event, argument):
        if not frame.f_code.co_filename.startswith(OUR_CODE):
            return None
        if event == "line":
            caller = frame.f_back
            while caller.f_code.co_filename.endswith("contextlib.py"):
                caller = caller.f_back
            action((frame.f_code.co_filename, frame.f_lineno, caller.f_code.co_name))
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(previous)


def at_every_place(call, action, done):
    """Repeat the call, with the action at one new place each time. Yields what it raised."""
    while True:
        count = len(done)

        def once(where, count=count):
            if len(done) == count and where not in done:
                done.add(where)
                action()

        raised = None
        try:
            with on_each_line(once):
                call()
        except KeyboardInterrupt as error:
            raised = error  # its traceback keeps the frames alive, as a notebook does
        if len(done) == count:
            return
        yield raised


@contextmanager
def second_caller(llm):
    expected, answers, stop = generate(llm, "z", greedy(3)), [], threading.Event()

    def keep_calling():
        while not stop.is_set():
            answers.append(generate(llm, "z", greedy(3)))
            time.sleep(0.001)

    thread = threading.Thread(target=keep_calling, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join(30)
    assert not thread.is_alive() and len(answers) > 10
    assert all(answer == expected for answer in answers)


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


def assert_idle(llm):
    assert llm.engine.stats().used_blocks == llm.engine.scheduler.blocks.host.num_used == 0
    assert not llm.engine.has_unfinished_requests()


def test_ctrl_c_on_any_line_leaves_nothing_held(llm):
    expected, done = generate(llm, "x", greedy(5)), set()
    for call in CALLS.values():
        for raised in at_every_place(lambda call=call: call(llm), press_ctrl_c, done):
            assert raised
            assert_idle(llm)
            llm.steps.clear()
    files = {where[0].rpartition("minipaged")[2][1:].replace("\\", "/") for where in done}
    assert {"api/llm.py", "api/shared_engine.py", "engine/interrupts.py", "memory/swap.py"} < files
    assert generate(llm, "x", greedy(5)) == expected


def test_ctrl_c_on_any_line_leaves_another_thread_unharmed(llm):
    done = set()
    with second_caller(llm):
        for call in CALLS.values():
            for raised in at_every_place(lambda call=call: call(llm), press_ctrl_c, done):
                assert raised
                llm._shared.between_steps_and_wait(
                    llm.steps.clear
                )  # so the step in progress has ended
                assert {request.prompt for request in list(llm.engine.requests.values())} <= {"z"}
    assert len(done) > 500
    assert_idle(llm)


def test_ctrl_c_on_any_line_of_stepping_by_hand(llm):
    def by_hand():
        engine.add_request("a", "ab", greedy(2))
        engine.step()
        engine.abort_request("a")

    engine, done = llm.engine, set()
    for raised in at_every_place(by_hand, press_ctrl_c, done):
        assert raised
        engine.abort_request("a")
        assert_idle(llm)
    assert len(done) > 200


def test_ctrl_c_on_any_line_of_close(tiny_folder):
    llms, done = [harsh_llm(tiny_folder, attention_backend="reference")], set()
    streams = [llms[0].stream("a", greedy(99, logit_bias={70: 99}))]
    next(streams[0])
    for raised in at_every_place(llms[0].close, press_ctrl_c, done):
        assert raised
    assert llms[0].engine.stats().used_blocks == 0 and list(streams[0]) == [] and len(done) > 30


def test_a_second_ctrl_c_ends_a_step_that_is_stuck(llm):
    reached = []

    def stuck(input_ids, scores):
        for press in range(3):
            reached.append(press)
            press_ctrl_c()

    with pytest.raises(KeyboardInterrupt):
        generate(llm, "a", greedy(5, logits_processors=[stuck]))
    assert reached == [0, 1]
    assert_idle(llm)


def test_ctrl_c_takes_effect_after_the_step_in_progress(llm):
    llm.engine.listeners.append(lambda _: press_ctrl_c())
    with pytest.raises(KeyboardInterrupt):
        generate(llm, "a", greedy(9))
    assert len(llm.steps) == 1


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_stream_finalised_on_any_line_harms_no_other_call(tiny_folder, by_hand):
    llm, streams, answers = harsh_llm(tiny_folder), [], []
    expected = generate(llm, "b", greedy(2)).token_ids

    def call():
        if by_hand:
            llm.engine.add_request("b", "b", greedy(2))
            outputs = [output for _ in range(2) for output in llm.engine.step()]
            answers.append([o for o in outputs if o.request_id == "b"][-1].outputs[0].token_ids)
        else:
            answers.append(generate(llm, "b", greedy(2)).token_ids)

    def start_a_stream():
        streams.append(llm.stream("a", greedy(99, logit_bias={70: 99})))
        next(streams[0])

    start_a_stream()
    for _ in at_every_place(call, streams.clear, set()):
        assert llm.engine.stats().used_blocks == 0
        llm.steps.clear()
        start_a_stream()
    assert len(answers) > 200 and all(answer == expected for answer in answers)


def test_a_stream_dropped_in_a_reference_cycle_is_aborted(llm):
    cycle = [llm.stream("a", greedy(9, logit_bias={70: 99}))]
    cycle.append(cycle)
    next(cycle[0])
    assert llm.engine.stats().used_blocks > 0
    del cycle
    gc.collect()
    assert_idle(llm)
