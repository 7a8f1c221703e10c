"""The architectures that we read, by the name that a GGUF file gives them."""

from collections.abc import Callable
from typing import Any, NamedTuple

from minipaged.loading.gguf import configs, layouts, tensor_names
from minipaged.loading.gguf.settings import Settings
from minipaged_kernels.matrices import Matrix


class Architecture(NamedTuple):
    options: Callable[[Settings], dict[str, Any]]
    names: dict[str, str]
    restore: Callable[[str, Matrix, Any], Matrix] = layouts.unchanged


ARCHITECTURES = {
    "gpt2": Architecture(configs.gpt2, tensor_names.GPT2, layouts.gpt2),
    "llama": Architecture(configs.llama, tensor_names.LLAMA, layouts.llama),
    "mistral3": Architecture(configs.llama, tensor_names.LLAMA, layouts.llama),
    "qwen2": Architecture(configs.qwen, tensor_names.LLAMA),
    "qwen3": Architecture(configs.qwen, tensor_names.QWEN3),
    "qwen35": Architecture(configs.qwen35, tensor_names.QWEN35, layouts.qwen35),
    "qwen35moe": Architecture(configs.qwen35, tensor_names.QWEN35_MOE, layouts.qwen35),
    "lfm2": Architecture(configs.lfm2, tensor_names.LFM2, layouts.lfm),
    "lfm2moe": Architecture(configs.lfm2, tensor_names.LFM2_MOE, layouts.lfm),
    "lfm3": Architecture(configs.lfm3, tensor_names.LFM3, layouts.lfm),
    "gemma4": Architecture(configs.gemma4, tensor_names.GEMMA4),
}
