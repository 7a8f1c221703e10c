"""`LLM` and `AsyncLLM`, and how many callers share one engine."""

from importlib import import_module

from minipaged.loading.gc_pause import collector_paused

with collector_paused():  # every engine starts here, so this is where torch is first imported
    import_module("torch")
