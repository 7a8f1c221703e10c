"""Jobs in another process, and their limit on processor time."""

import functools
import os
import re
import time

import psutil
import pytest

from minipaged.sampling import worker
from support.harness import run_python


def run(function, *arguments, seconds=5):
    with worker.time_limit(seconds):
        return worker.run(function, *arguments)


def test_a_worker_is_kept_after_a_result_or_an_exception():
    pid = run(os.getpid)
    with pytest.raises(ValueError, match="invalid literal"):
        run(int, "x")
    assert run(os.getpid) == pid != os.getpid()


def test_waiting_for_a_busy_machine_costs_nothing():
    run(os.getpid)
    assert run(time.sleep, 0.6, seconds=0.2) is None


def test_native_code_is_stopped_at_the_limit_and_an_outer_limit_holds():
    pid = run(os.getpid)
    with worker.time_limit(0.1):
        with pytest.raises(worker.OutOfTimeError):
            run(re.match, "(a+)+$", "a" * 60 + "!", seconds=1000)
        with pytest.raises(worker.OutOfTimeError):
            run(os.getpid)
    assert not psutil.pid_exists(pid) and run(abs, -1) == 1


def test_a_worker_that_dies_is_replaced():
    with pytest.raises(worker.CrashError):
        run(os._exit, 1)
    pid = run(os.getpid)
    psutil.Process(pid).kill()
    worker._idle[-1].process.wait()
    assert run(os.getpid) != pid


def test_what_a_worker_prints_is_not_taken_for_a_reply(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('Welcome', end='', flush=True)")
    monkeypatch.syspath_prepend(tmp_path)
    worker._close_idle_workers()
    assert run(functools.partial(print, flush=True), "Hello") is None


@pytest.mark.posix
def test_a_fork_gets_its_own_worker_and_none_outlives_its_parent():
    script = """
import os
from minipaged.sampling import worker
def worker_id():
    with worker.time_limit(5):
        return worker.run(os.getpid)
first = worker_id()
if os.fork() == 0:
    os._exit(worker_id() == first)
assert os.wait()[1] == 0 and worker_id() == first
print(first)
"""
    result = run_python("-c", script)
    assert result.returncode == 0, result.stderr
    assert not psutil.pid_exists(int(result.stdout))
