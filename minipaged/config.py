"""The options of `LLM`, checked before anything is loaded. docs/api.md describes each."""

from dataclasses import dataclass
from typing import Any

from minipaged import checks

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_BACKENDS = ["auto", "reference", "cpu", "triton"]
_DTYPE_ALIASES = {"half": "float16", "float": "float32"}


@checks.known_options("LLM")
@dataclass(kw_only=True)
class EngineConfig:
    # What to load
    tokenizer: Any = None
    skip_tokenizer_init: bool = False
    revision: str | None = None
    trust_remote_code: bool = False

    # Where to compute
    dtype: str = "auto"
    device: str = "auto"
    attention_backend: str = "auto"
    enforce_eager: bool = False
    model_impl: str = "auto"
    tensor_parallel_size: int = 1

    # The KV pool
    block_size: int = 16
    num_blocks: int | None = None
    kv_cache_memory_bytes: int | None = None
    gpu_memory_utilization: float = 0.9
    enable_prefix_caching: bool = True

    # Scheduling
    max_model_len: int | None = None
    max_num_seqs: int = 256
    max_num_batched_tokens: int | None = None
    preemption_mode: str = "recompute"
    swap_space: float | None = None  # GiB

    seed: int | None = None

    def __post_init__(self) -> None:
        self.device = str(self.device)
        self.dtype = str(self.dtype).removeprefix("torch.")
        self.dtype = _DTYPE_ALIASES.get(self.dtype, self.dtype)
        checks.one_of("dtype", self.dtype, ["auto", "float32", "bfloat16", "float16"])
        checks.one_of("attention_backend", self.attention_backend, _BACKENDS)
        checks.one_of("model_impl", self.model_impl, ["auto", "native", "transformers"])
        checks.integer("tensor_parallel_size", self.tensor_parallel_size, 1)
        if self.tensor_parallel_size > 1:
            checks.one_of(
                "With tensor parallelism, model_impl", self.model_impl, ["auto", "native"]
            )
            self.model_impl = "native"
        checks.one_of("preemption_mode", self.preemption_mode, ["recompute", "swap"])
        for name in (
            "skip_tokenizer_init",
            "trust_remote_code",
            "enable_prefix_caching",
            "enforce_eager",
        ):
            checks.flag(name, getattr(self, name))

        checks.number("gpu_memory_utilization", self.gpu_memory_utilization, 0, 1)
        self.block_size = checks.integer("block_size", self.block_size, 1, 256)
        self.max_num_seqs = checks.integer("max_num_seqs", self.max_num_seqs, 1)
        for name in ("num_blocks", "kv_cache_memory_bytes", "max_num_batched_tokens"):
            if getattr(self, name) is not None:
                setattr(self, name, checks.integer(name, getattr(self, name), 1))
        if self.max_model_len is not None:
            self.max_model_len = checks.integer("max_model_len", self.max_model_len, 2)
        if self.swap_space is not None:
            self.swap_space = checks.number("swap_space", self.swap_space, 0)
            checks.one_of("With swap_space, preemption_mode", self.preemption_mode, ["swap"])
        if self.seed is not None:
            self.seed = checks.integer("seed", self.seed)

        if self.num_blocks and self.kv_cache_memory_bytes:
            raise ValueError("num_blocks and kv_cache_memory_bytes both size the pool: give one.")
        if self.tokenizer is not None and self.skip_tokenizer_init:
            raise ValueError("Give a tokenizer or skip_tokenizer_init=True, not both.")
