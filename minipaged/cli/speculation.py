"""The three flags that make a `speculative_config`, and the default of `serve` and `chat`."""

import json
from typing import TYPE_CHECKING, Any

from minipaged import checks
from minipaged.config import EngineConfig

if TYPE_CHECKING:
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
    from minipaged.runner.devices import choose_device, uses_cpu_kernels

    config = EngineConfig(**options)
    if "speculative_config" in options or config.tensor_parallel_size > 1 or not model.definition:
        return options
    device = choose_device(config)
    chosen = options | {"device": str(device)}  # so that the engine does not try the GPU again
    return chosen | {"speculative_config": NGRAM} if uses_cpu_kernels(config, device) else chosen


def open_description(model: Any, options: dict[str, Any]) -> "Pretrained":
    """Opening may ask the hub, so a command does it once, and hands the result to the engine."""
    from minipaged.loading.gc_pause import collector_paused

    with collector_paused():
        from minipaged.loading.pretrained import Pretrained
        from minipaged.runner.devices import choose_device

    config = EngineConfig(**options)
    if config.attention_backend == "triton":
        choose_device(config)  # its interpreter must be switched on before Transformers is imported
    return Pretrained.open(model, config.revision, config.trust_remote_code, config.model_impl)
