"""Record an engine at work, and step through the recording in a browser."""

from minipaged.trace.recording import record
from minipaged.trace.trace import Trace

__all__ = ["Trace", "record"]
