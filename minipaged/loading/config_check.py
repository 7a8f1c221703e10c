"""Which code runs a config. An option that changes the arithmetic is honoured, or refused."""

from typing import Any

from minipaged import checks
from minipaged.checks import explain_failure
from minipaged.models.base import options_per_layer
from minipaged.models.bridge.support import check_config
from minipaged.models.families import FAMILIES, Definition


def choose_definition(config: Any, model_impl: str, trust_remote_code: bool) -> Definition | None:
    """None if Transformers' code is to run the model. Raises if nothing can."""
    _refuse_what_nothing_runs(config, trust_remote_code)
    definition = FAMILIES.get(config.model_type)
    fits = definition and options_per_layer(config) <= definition.options_per_layer
    if definition and fits and model_impl != "transformers":
        definition.model.read_shape(config)
        return definition
    if model_impl == "native":
        raise ValueError(
            f"This needs one of our own model definitions ({', '.join(FAMILIES)}), "
            f"but the model_type is {config.model_type!r}."
        )
    with explain_failure(refusal(config)):
        check_config(config)
    return None


def refusal(config: Any) -> str:
    return f"model_type {config.model_type!r} is not supported"


def _refuse_what_nothing_runs(config: Any, trust_remote_code: bool) -> None:
    for option in ("quantization_config", "quantization"):  # the second is MLX's
        if getattr(config, option, None):
            raise ValueError(
                f"The model has a {option}. Of quantised checkpoints, only GGUF files are "
                "supported. Give one, or the model that this was made from, with "
                "quantization='int8' (--quantization int8) to keep it small."
            )
    for option in ("add_cross_attention", "attention_chunk_size"):
        if getattr(config, option, None):
            raise ValueError(f"The model's {option} is not supported.")
    checks.one_of("The model's is_causal", getattr(config, "is_causal", True), [True])
    if trust_remote_code and "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {}):
        raise ValueError(
            "The model's auto_map names code of its own, which is not supported. Leave out "
            "trust_remote_code to use Transformers' code for it."
        )
