"""Speculative decoding: guess a sequence's next tokens, and check them all in one forward pass.

Read `draft.py` first, then `engine.py` and `speculator.py`. The guesses come from `ngram.py` and
`draft_model.py`.
"""
