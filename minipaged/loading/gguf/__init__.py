"""GGUF files, presented as the config and the checkpoint that they were made from.

Start at `model.py`. `names.py` finds the files, and `header.py` and `parts.py` read what they say.
`configs.py` makes a Transformers config of that, and `tensors.py` a checkpoint.
"""
