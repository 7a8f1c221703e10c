"""A LoRA adapter as PEFT saves it: its options, checked, and where its base model is."""

import logging
import math
import re
from pathlib import Path
from typing import Any

from minipaged import checks
from minipaged.loading.source import ADAPTER_CONFIG, Source

logger = logging.getLogger("minipaged")

# With these, the adapted layer is more than one matrix, or its tensors mean something else.
REFUSED_OPTIONS = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "megatron_config",
    "monteclora_config",
    "target_parameters",
    "trainable_token_indices",
    "use_bdlora",
    "use_qalora",
    "velora_config",
)
# Honoured, or shown by the saved tensors themselves, or of use only in training.
KNOWN_OPTIONS = re.compile(
    r"(alpha|layers|rank)_pattern|(exclude|target)_modules|(peft|task)_type|auto_mapping|bias|r"
    r"|base_model_name_or_path|ensure_weight_tying|eva_config|fan_in_fan_out|inference_mode"
    r"|init_lora_weights|layers_to_transform|lora_alpha|lora_dropout|megatron_core|modules_to_\w+"
    r"|peft_version|qalora_group_size|revision|runtime_config|use_dora|use_rslora"
    r"|target_modules_to_tie"
)
# The others, such as PiSSA, change the base weights before training.
PLAIN_INITIALISATIONS = [True, False, "gaussian", "eva", "orthogonal"]


class Adapter:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.options = options = source.json(ADAPTER_CONFIG)
        checks.one_of("The adapter's peft_type", options.get("peft_type"), ["LORA"])
        checks.one_of("The adapter's task_type", options.get("task_type"), ["CAUSAL_LM", None])
        initialisation = options.get("init_lora_weights", True)
        if refused := [name for name in REFUSED_OPTIONS if options.get(name)]:
            _refuse(refused[0])
        if initialisation not in PLAIN_INITIALISATIONS:
            _refuse(f"init_lora_weights={initialisation!r}")
        path = find_adapter_weights(source)
        if path is None:
            raise ValueError(f"{source.name!r} has {ADAPTER_CONFIG}, but no adapter_model file.")
        self.path: Path = path

    def open_base(self) -> Source:
        name = self.options.get("base_model_name_or_path")
        if not isinstance(name, str) or not name:
            raise ValueError("there is none")
        base = Source(name, self.options.get("revision"), self.source.trust_remote_code)
        if base.file(ADAPTER_CONFIG):
            raise ValueError(f"{name!r} has an adapter too, and an engine takes only one")
        return base

    def warn_of_unknown_options(self) -> None:
        used = [name for name, value in self.options.items() if value]
        if unknown := [name for name in used if not KNOWN_OPTIONS.fullmatch(name)]:
            logger.warning(f"These options of the adapter are unknown, and ignored: {unknown}.")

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


def find_adapter_weights(source: Source) -> Path | None:
    return source.file("adapter_model.safetensors") or source.file("adapter_model.bin")


def _refuse(option: str) -> None:
    raise ValueError(
        f"The adapter's {option} is not supported. Merge it with PEFT's merge_and_unload(), and "
        "save the result in a folder of its own."
    )
