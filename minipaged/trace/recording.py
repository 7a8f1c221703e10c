"""Attaching a recorder to an engine."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from minipaged.trace.hybrid import HybridRecorder
from minipaged.trace.recorder import Recorder
from minipaged.trace.trace import Trace

if TYPE_CHECKING:
    from minipaged.api.llm import LLM


@contextmanager
def record(llm: "LLM") -> Iterator[Trace]:
    """Record every step that runs inside the block. The trace is complete after it."""
    is_hybrid = llm.engine.scheduler.blocks.layout.is_hybrid
    recorder = (HybridRecorder if is_hybrid else Recorder)(llm.engine)
    llm.engine.listeners.append(recorder.on_step)
    llm.engine.scheduler.preemption_listeners.append(recorder.on_preemption)
    try:
        yield recorder.trace
    finally:
        llm.engine.listeners.remove(recorder.on_step)
        llm.engine.scheduler.preemption_listeners.remove(recorder.on_preemption)
        recorder.finish()
