"""Judging a learner's code: a check for each part, and the process that runs it."""
