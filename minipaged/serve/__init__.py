"""Serving many callers: `AsyncLLM`, which needs no extra, and the HTTP server around it."""
