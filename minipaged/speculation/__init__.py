"""Speculative decoding: guess a sequence's next tokens, and check them all in one forward pass.

Read `draft.py` first, then `speculator.py`. `ngram.py` and `draft_model.py` make the guesses.
"""
