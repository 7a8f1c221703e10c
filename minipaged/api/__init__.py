"""`LLM` and `AsyncLLM`, and how many callers share one engine."""
