"""The options of `LLM`, declared once. Their checks and their command-line flags come from here."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from minipaged import checks
from minipaged.checks import option

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_DTYPE_ALIASES = {"half": "float16", "float": "float32"}
TOOL_CALL_PARSERS = [
    "hermes",
    "qwen3_coder",
    "llama3_json",
    "gemma4",
    "mistral",
    "mistral_nemo",
    "phi4_mini",
    "granite",
    "smollm2",
    "lfm2",
    "olmo3",
    "pythonic",
]
REASONING_PARSERS = ["qwen3", "deepseek_r1", "gemma4", "mistral", "granite"]


def _dtype_name(dtype: Any) -> str:
    name = str(dtype).removeprefix("torch.")
    return _DTYPE_ALIASES.get(name, name)


def _read_overrides(given: Any) -> dict[str, Any]:
    if isinstance(given, str):
        with checks.explain_failure("override_generation_config is not JSON"):
            given = json.loads(given)
    if not isinstance(given, Mapping | None):
        checks.reject("override_generation_config", "a dict such as {'num_beams': None}", given)
    return dict(given or {})


@checks.known_options("speculative_config")
@dataclass(kw_only=True)
class SpeculativeConfig:
    method: str | None = option(None, choices=["ngram", "draft_model"])
    model: Any = None  # the draft model: a name, a folder or a Transformers model
    num_speculative_tokens: int = option(15, low=1, high=64)  # the most in one draft
    prompt_lookup_min: int | None = option(None, low=1, high=32)
    prompt_lookup_max: int | None = option(None, low=1, high=32)

    def __post_init__(self) -> None:
        checks.check_options(self)
        if self.model == "ngram" and self.method != "draft_model":  # vLLM's older spelling
            self.method, self.model = "ngram", None
        if (self.method == "ngram") == (self.model is not None):
            raise ValueError("speculative_config needs either method 'ngram' or a draft model.")
        shortest, longest = self.lookup_sizes
        checks.integer("prompt_lookup_min", shortest, 1, longest)

    @property
    def lookup_sizes(self) -> tuple[int, int]:
        """The shortest and longest n-gram. Beside a draft model, short ones are not worth using."""
        longest = self.prompt_lookup_max or max(4, self.prompt_lookup_min or 0)
        return self.prompt_lookup_min or (1 if self.model is None else longest), longest


@checks.known_options("LLM")
@dataclass(kw_only=True)
class EngineConfig:
    # What to load
    tokenizer: Any = option(None, "A name or folder, if not the model's.")
    skip_tokenizer_init: bool = option(False, "Work with token ids alone.")
    revision: str | None = option(None, "The model's branch, tag or commit.")
    trust_remote_code: bool = option(False, "Let the tokenizer run code from its repository.")
    override_generation_config: Any = option(
        None, """Replaces settings of the model's, as JSON such as '{"num_beams": null}'."""
    )

    # Where to compute
    dtype: str = option(
        "auto", "The number format.", choices=["auto", "float32", "bfloat16", "float16"]
    )
    kv_cache_dtype: str = option(
        "auto", "The KV cache's number format.", choices=["auto", "float32", "bfloat16", "float16"]
    )
    quantization: str | None = option(
        None, "Quantise the weights while loading them, on a CPU.", choices=["int8"]
    )
    device: str = option("auto", "auto, cpu, cuda or cuda:N.")
    attention_backend: str = option(
        "auto", "Whose kernels run.", choices=["auto", "reference", "cpu", "triton"]
    )
    enforce_eager: bool = option(False, "Do not replay decode steps from graphs.")
    model_impl: str = option(
        "auto", "Whose model definition runs.", choices=["auto", "native", "transformers"]
    )
    tensor_parallel_size: int = option(1, "Split the model over this many processes.", low=1)

    # The KV pool
    block_size: int = option(16, "Tokens in a block, 1 to 256.", low=1, high=256)
    num_blocks: int | None = option(None, "The pool's size in blocks.", low=1)
    kv_cache_memory_bytes: int | None = option(None, "The pool's size in bytes.", low=1)
    gpu_memory_utilization: float = option(0.9, "The share of the GPU to use.", low=0, high=1)
    enable_prefix_caching: bool = option(True, "Reuse the K/V of repeated prefixes.")

    # Scheduling
    max_model_len: int | None = option(None, "The longest prompt plus output.", low=2)
    max_num_seqs: int = option(256, "The most sequences in a step.", low=1)
    max_num_batched_tokens: int | None = option(None, "The most tokens in a step.", low=1)
    preemption_mode: str = option(
        "recompute", "What becomes of a preempted sequence's K/V.", choices=["recompute", "swap"]
    )
    swap_space: float | None = option(None, "GiB of host memory for swapping.", low=0)

    # The fields of `SpeculativeConfig`. Its flags are in cli/speculation.py.
    speculative_config: Mapping[str, Any] | None = None

    # Reading a chat model's replies
    tool_call_parser: str | None = option(
        None,
        "How the model writes tool calls, if its chat template does not show it.",
        choices=TOOL_CALL_PARSERS,
    )
    reasoning_parser: str | None = option(
        None,
        "How the model marks its reasoning, if its chat template does not show it.",
        choices=REASONING_PARSERS,
    )

    seed: int | None = option(None, "Seeds the requests that bring no seed.")

    def __post_init__(self) -> None:
        self.device = str(self.device)
        self.dtype, self.kv_cache_dtype = map(_dtype_name, (self.dtype, self.kv_cache_dtype))
        checks.check_options(self)
        _ = self.speculation  # checks it
        self.override_generation_config = _read_overrides(self.override_generation_config)

        if self.tensor_parallel_size > 1:
            checks.one_of(
                "With tensor parallelism, model_impl", self.model_impl, ["auto", "native"]
            )
            self.model_impl = "native"
        if self.swap_space is not None:
            checks.one_of("With swap_space, preemption_mode", self.preemption_mode, ["swap"])
        if self.num_blocks and self.kv_cache_memory_bytes:
            raise ValueError("num_blocks and kv_cache_memory_bytes both size the pool: give one.")
        if self.tokenizer is not None and self.skip_tokenizer_init:
            raise ValueError("Give a tokenizer or skip_tokenizer_init=True, not both.")

    @property
    def speculation(self) -> SpeculativeConfig | None:
        if (fields := self.speculative_config) is None:
            return None
        if not isinstance(fields, Mapping) or not all(isinstance(key, str) for key in fields):
            checks.reject("speculative_config", "a dict such as {'method': 'ngram'}", fields)
        return SpeculativeConfig(**fields)
