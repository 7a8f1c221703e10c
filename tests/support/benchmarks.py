"""Benchmarks without what they do only for the sake of their timings."""

from minipaged.bench import measure
from minipaged_kernels.cpu import ceilings


def measure_in_this_process(monkeypatch):
    """No system gets a process of its own."""
    monkeypatch.setattr(measure, "_run_apart", measure.run_once)


def shorten_the_ceilings(monkeypatch):
    monkeypatch.setattr(ceilings, "ROUNDS", 10**4)
    monkeypatch.setattr(ceilings, "BYTES", 2**20)
