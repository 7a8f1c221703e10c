"""Refusing to run in a process that was forked after a model was loaded.

A fork copies no threads, but it does copy their locks and OpenMP's record of its workers. The child
would hang, or be killed by OpenMP.
"""

import os

_loader_pid: int | None = None


def note_model_load() -> None:
    global _loader_pid
    refuse_if_forked()
    _loader_pid = os.getpid()


def is_forked() -> bool:
    return _loader_pid not in (None, os.getpid())


def refuse_if_forked() -> None:
    if is_forked():
        raise RuntimeError(
            "minipaged cannot run in a process that was forked after a model was loaded. Use "
            "multiprocessing.get_context('spawn'), and load the model in each process."
        )
