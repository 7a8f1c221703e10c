"""The step, and who runs in it."""
