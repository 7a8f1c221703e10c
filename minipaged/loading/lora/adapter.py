"""A LoRA adapter as PEFT saves it: its options, checked, and where its base model is."""

import math
import re
from pathlib import Path
from typing import Any

from minipaged import checks
from minipaged.loading.gguf.names import locate
from minipaged.loading.source import ADAPTER_CONFIG, Source
from minipaged.loading.two_formats import require_same_weights
from minipaged.loading.weight_files import WeightFiles

# Honoured, or shown by the saved tensors themselves, or of use only in training. With any other,
# the adapted layer may be more than one matrix, or its tensors may mean something else.
KNOWN_OPTIONS = re.compile(
    r"(alpha|layers|rank)_pattern|(exclude|target)_modules|(peft|task)_type|auto_mapping|bias|r"
    r"|base_model_name_or_path|ensure_weight_tying|fan_in_fan_out|inference_mode"
    r"|init_lora_weights|layers_to_transform|lora_alpha|lora_dropout|megatron_core|modules_to_\w+"
    r"|peft_version|qalora_group_size|revision|runtime_config|use_dora|use_rslora"
    r"|target_modules_to_tie|unsloth_(training_method|load_in_4bit)"
    r"|(astra|corda|eva|loftq|lora_ga)_config"  # they only tune `init_lora_weights`
)
# The others, such as PiSSA, change the base weights before training.
PLAIN_INITIALISATIONS = [True, False, "gaussian", "eva", "orthogonal"]
SAFETENSORS, PICKLE = "adapter_model.safetensors", "adapter_model.bin"


class Adapter:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.options = options = source.json(ADAPTER_CONFIG)
        checks.one_of("The adapter's peft_type", options.get("peft_type"), ["LORA"])
        checks.one_of("The adapter's task_type", options.get("task_type"), ["CAUSAL_LM", None])
        initialisation = options.get("init_lora_weights", True)
        for name, value in options.items():
            if value and not KNOWN_OPTIONS.fullmatch(name):
                _refuse(name)
        if initialisation not in PLAIN_INITIALISATIONS:
            _refuse(f"init_lora_weights={initialisation!r}")
        path = source.file(SAFETENSORS) or source.file(PICKLE)
        if path is None:
            advice = source.what_it_may_be() or (
                f" Put it there, or if the weights there already hold it, delete {ADAPTER_CONFIG}."
                + source.how_to_edit()
            )
            raise ValueError(
                f"{source.name!r} has {ADAPTER_CONFIG}, but no adapter_model file.{advice}"
            )
        if source.is_folder and path.name != PICKLE and (pickle := source.file(PICKLE)):
            require_same_weights(source, WeightFiles([path], [pickle]))
        self.path: Path = path

    def open_base(self) -> Source:
        name = self.options.get("base_model_name_or_path")
        if not isinstance(name, str) or not name:
            raise ValueError("there is none")
        base, gguf_files = locate(name, self.options.get("revision"), self.source.trust_remote_code)
        if gguf_files:
            raise ValueError(f"{name!r} is a GGUF model, and an adapter needs the original weights")
        if base.file(ADAPTER_CONFIG):
            raise ValueError(f"{name!r} has an adapter too, and an engine takes only one")
        return base

    def rank(self, layer: str) -> int:
        return checks.integer("The adapter's r", self._option_of(layer, "r", "rank_pattern"), 1)

    def scale(self, layer: str) -> float:
        alpha = self._option_of(layer, "lora_alpha", "alpha_pattern")
        rank = self.rank(layer)
        divisor = math.sqrt(rank) if self.options.get("use_rslora") else rank
        return checks.number("The adapter's lora_alpha", alpha) / divisor

    def _option_of(self, layer: str, option: str, exceptions: str) -> Any:
        """`exceptions` maps regular expressions for the end of a layer's name to other values."""
        with checks.explain_failure(f"Cannot read the adapter's {exceptions}"):
            for pattern, value in (self.options.get(exceptions) or {}).items():
                if re.match(rf"(.*\.)?({pattern})$", layer):
                    return value
        return self.options.get(option, 8)  # PEFT's default for both


def _refuse(option: str) -> None:
    raise ValueError(
        f"The adapter's {option} is not supported. Merge it with PEFT's merge_and_unload(), and "
        "save the result in a folder of its own."
    )
