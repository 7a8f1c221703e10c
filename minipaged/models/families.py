"""The model types that we know, by their `model_type`."""

from typing import NamedTuple

from minipaged.models import gpt2, llama
from minipaged.models.splits import Plan


class Definition(NamedTuple):
    model: type[gpt2.GPT2 | llama.Llama]
    tensor_parallel_plan: Plan  # the model cannot be split unless this names all its tensors


_GPT2 = Definition(gpt2.GPT2, gpt2.TENSOR_PARALLEL_PLAN)
_LLAMA = Definition(llama.Llama, llama.TENSOR_PARALLEL_PLAN)
# Any other decoder runs on Transformers' code, through `bridge/`.
FAMILIES = {"gpt2": _GPT2, "llama": _LLAMA, "mistral": _LLAMA, "qwen2": _LLAMA, "qwen3": _LLAMA}

# Given text alone, these run their text model unchanged. Others need not: PaliGemma, for one,
# lets a prompt's tokens attend forwards.
MULTIMODAL = ("gemma3", "gemma4", "gemma4_unified", "llava", "mistral3")
