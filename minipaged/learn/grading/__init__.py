"""Judging a learner's code, and the process that runs it."""
