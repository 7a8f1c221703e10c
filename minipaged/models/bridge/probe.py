"""Trying a Transformers model at load, since its code may do anything between our calls."""

import numpy as np
import torch
from torch import Tensor

from minipaged.models.bridge.attention import Unsupported
from minipaged.models.bridge.model import TransformersModel
from minipaged.models.bridge.support import windows
from minipaged_kernels import Batch

BLOCK_SIZE = 16
STEPS = [[(0, 5), (0, 3)], [(5, 9), (3, 4)]]  # the chunks of two sequences, one block each
WINDOW = 3  # the real one is too long for a short prompt to reach


def probe(model: TransformersModel) -> None:
    """Two prompts, side by side and in chunks, must give the logits that each gives alone."""
    prompts = [[(7 + 31 * i * end) % model.shape.vocab_size for i in range(end)] for end in (9, 4)]
    _compare(model, prompts, "a short prompt does not give its own logits")
    if any(model.windows):
        config, kept = model.hf.config, model.windows
        real, config.sliding_window = config.sliding_window, WINDOW
        model.windows = windows(config)
        layers = [m for m in model.hf.modules() if getattr(m, "sliding_window", None) == real]
        for layer in layers:
            layer.sliding_window = WINDOW
        _compare(model, prompts, "its sliding window is not where its config says")
        for holder in (config, *layers):
            holder.sliding_window = real
        model.windows = kept


def _compare(model: TransformersModel, prompts: list[list[int]], problem: str) -> None:
    ours = _paged_logits(model, prompts).float()
    own = torch.cat([model.own_logits(prompt) for prompt in prompts]).float()
    if not own.isfinite().all():
        raise Unsupported(f"its own logits overflow in {model.backend.dtype}. Try dtype='float32'")
    tolerance = 1e-3 if model.backend.is_exact else 0.1
    if ours.shape[1] != model.shape.vocab_size or not (ours - own).norm() <= tolerance * own.norm():
        rounding = ", perhaps because of rounding. Try dtype='float32', and no quantization"
        raise Unsupported(problem if model.backend.is_exact else problem + rounding)


def _paged_logits(model: TransformersModel, prompts: list[list[int]]) -> Tensor:
    ops, shape = model.backend, model.shape
    caches = [ops.allocate_cache(len(prompts), BLOCK_SIZE, *each) for each in shape.kv_shapes]
    logits, slots = [], []
    for chunks in STEPS:
        rows = [(block, at) for block, chunk in enumerate(chunks) for at in range(*chunk)]
        batch = Batch(
            token_ids=[prompts[block][at] for block, at in rows],
            positions=[at for _, at in rows],
            slots=[block * BLOCK_SIZE + at for block, at in rows],
            query_starts=np.cumsum([0, *(end - start for start, end in chunks)]),
            context_lens=[end for _, end in chunks],
            block_tables=[[0], [1]],
        )
        slots += batch.slots
        batch = Batch(*(np.array(column, np.int64) for column in batch))
        logits.append(model.head(model.forward(batch.on(ops), caches)))
    return torch.cat(logits)[np.argsort(slots).tolist()]
