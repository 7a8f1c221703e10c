"""The seeded runs whose tokens `release/stored/samples.json` holds."""

import numpy as np
import torch

from minipaged import SamplingParams
from support.harness import as_prompt, harsh_llm
from support.tiny import tiny_model

PROMPTS = [[5, 9, 200, 9, 31], [77]]
CASES = {
    "plain": {"seed": 0},
    "the engine's seed": {},
    "a huge negative seed": {"seed": 10 - 2**70, "temperature": 1.5},
    "several answers": {"seed": 1, "n": 3},
    "filters": {"seed": 2, "temperature": 2, "top_k": 20, "top_p": 0.9, "min_p": 0.02},
    "repetition": {"seed": 3, "n": 2, "repetition_penalty": 0.6},
    "counts": {"seed": 4, "n": 2, "presence_penalty": 1, "frequency_penalty": -1.5},
    "bias and min_tokens": {
        "seed": 15,
        "logit_bias": {7: 30, 9: 6},
        "stop_token_ids": [7],
        "min_tokens": 6,
        "repetition_penalty": 1.3,
    },
}


def seeded_samples(backend):
    model, rng = tiny_model("llama"), np.random.RandomState(0)  # NumPy has frozen this stream
    with torch.no_grad():
        for _, parameter in sorted(model.named_parameters()):
            parameter.copy_(torch.tensor(rng.normal(parameter.dim() == 1, 0.3, parameter.shape)))
    llm, samples = harsh_llm(model, attention_backend=backend, seed=11), {}
    for name, fields in CASES.items():
        results = llm.generate([*map(as_prompt, PROMPTS)], SamplingParams(**fields), use_tqdm=False)
        samples[name] = [output.token_ids for result in results for output in result.outputs]
    return samples
