"""The HTTP server around `AsyncLLM`. Start at `app.py`."""
