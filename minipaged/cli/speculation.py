"""The three flags that make a `speculative_config`, and the default of `serve` and `chat`."""

import json
import warnings
from typing import TYPE_CHECKING, Any

from minipaged import checks
from minipaged.config import EngineConfig

if TYPE_CHECKING:
    import torch

    from minipaged.loading.pretrained import Pretrained

NGRAM = {"method": "ngram"}
FLAGS: dict[str, tuple[Any, str]] = {
    "speculation": (
        bool,
        "Guess tokens from the context. Default: on for serve and chat on a CPU.",
    ),
    "draft_model": (str, "A small model of the same family, to guess tokens with."),
    "speculative_config": (str, """JSON, such as '{"method": "ngram"}'."""),
}


def read_flags(given: dict[str, Any]) -> dict[str, Any]:
    """From engine flags to options of `LLM`. `--no-speculation` gives a config of None."""
    options = dict(given)
    is_on = options.pop("speculation", None)
    model, text = options.pop("draft_model", None), options.pop("speculative_config", None)
    if model is None and text is None:
        if is_on is not None:
            options["speculative_config"] = NGRAM if is_on else None
        return options
    if is_on is False:
        raise ValueError("--no-speculation cannot go with --draft-model or --speculative-config.")
    with checks.explain_failure("--speculative-config is not JSON"):
        fields = {} if text is None else json.loads(text)
    if not isinstance(fields, dict):
        checks.reject("--speculative-config", "a JSON object", fields)
    if model is not None:
        if fields.get("model", model) != model:
            raise ValueError("--draft-model and --speculative-config name different models.")
        fields["model"] = model
    return options | {"speculative_config": fields}


def with_default_speculation(model: "Pretrained", options: dict[str, Any]) -> dict[str, Any]:
    """N-gram lookup, wherever logits do not depend on the batch, so that no token can change."""
    from minipaged.runner.devices import uses_cpu_kernels

    config = EngineConfig(**options)
    if "speculative_config" in options or config.tensor_parallel_size > 1:
        return options
    if uses_cpu_kernels(config, _device(config)) and model.definition:
        return options | {"speculative_config": NGRAM}
    return options


def open_description(model: Any, options: dict[str, Any]) -> "Pretrained":
    """Opening may ask the hub, so a command does it once, and hands the result to the engine."""
    config = EngineConfig(**options)
    _device(config)  # before Transformers is imported
    from minipaged.loading.pretrained import Pretrained

    return Pretrained.open(model, config.revision, config.trust_remote_code, config.model_impl)


def _device(config: EngineConfig) -> "torch.device":
    from minipaged.runner.devices import FallbackWarning, choose_device

    with warnings.catch_warnings(action="ignore", category=FallbackWarning):  # the engine warns
        return choose_device(config)
