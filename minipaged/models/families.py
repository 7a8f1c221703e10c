"""The model types that we know, by their `model_type`."""

from typing import NamedTuple

from minipaged.models import gemma4, gpt2, lfm, llama, qwen3_5
from minipaged.models.splits import Plan


class Definition(NamedTuple):
    model: type[gpt2.GPT2 | llama.Llama | gemma4.Gemma4 | lfm.LFM | qwen3_5.Qwen35]
    tensor_parallel_plan: Plan | None = None  # it must name all the model's tensors
    options_per_layer: frozenset[str] = frozenset()  # those that may differ from layer to layer


_GPT2 = Definition(gpt2.GPT2, gpt2.TENSOR_PARALLEL_PLAN)
_LLAMA = Definition(llama.Llama, llama.TENSOR_PARALLEL_PLAN)
_GEMMA4 = Definition(gemma4.Gemma4, options_per_layer=gemma4.OPTIONS_PER_LAYER)
# Any other decoder runs on Transformers' code, through `bridge/`.
FAMILIES = {
    "gpt2": _GPT2,
    **dict.fromkeys(["llama", "mistral", "qwen2", "qwen3"], _LLAMA),
    **dict.fromkeys(["gemma4_text", "gemma4_unified_text"], _GEMMA4),
    **dict.fromkeys(["lfm2", "lfm2_moe", "lfm3"], Definition(lfm.LFM)),
    **dict.fromkeys(["qwen3_5_text", "qwen3_5_moe_text"], Definition(qwen3_5.Qwen35)),
}

# Given text alone, these run their text model unchanged. Others need not: PaliGemma, for one,
# lets a prompt's tokens attend forwards.
MULTIMODAL = (
    "gemma3",
    "gemma4",
    "gemma4_unified",
    "lfm2_vl",
    "lfm3_vl",
    "llava",
    "mistral3",
    "qwen3_5",
    "qwen3_5_moe",
)
