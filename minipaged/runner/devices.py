"""Choosing a device, a dtype and a back end that work on this machine."""

import re
import warnings
from typing import Any

import torch

from minipaged import checks
from minipaged.checks import summarise
from minipaged.config import EngineConfig
from minipaged.loading.gc_pause import collector_paused
from minipaged.loading.pretrained import Pretrained
from minipaged.models.base import ModelShape
from minipaged_kernels import Backend
from minipaged_kernels.gpu import AMPERE, TURING, has_triton, is_older_than, use_interpreter
from minipaged_kernels.gpu.self_check import check_kernels
from minipaged_kernels.reference import ReferenceBackend

CPU = torch.device("cpu")
OVERFLOW_FLOAT16 = ("gemma2", "gemma3", "gemma4", "glm4")  # how their model types begin


class FallbackWarning(UserWarning):
    """The fast path failed, and a slower one is in use. Tests and benchmarks make this an error."""


def fall_back(cause: str, remedy: str) -> None:
    warnings.warn(f"{cause}. {remedy}.", FallbackWarning, stacklevel=2)


def choose_device(config: EngineConfig) -> torch.device:
    """Call this before Transformers is imported, or Triton's interpreter cannot be switched on."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d{1,2})?", config.device):
        checks.reject("device", "'auto', 'cpu', 'cuda' or 'cuda:N'", config.device)
    if config.attention_backend == "triton" and not has_triton():
        raise ValueError(
            "attention_backend='triton' needs Triton, which is not installed. It exists for Linux "
            "only; elsewhere, leave attention_backend at 'auto'."
        )
    if config.quantization and (
        config.device.startswith("cuda") or config.attention_backend == "triton"
    ):
        raise ValueError(
            f"quantization={config.quantization!r} has no GPU or Triton kernels. Leave it out, or "
            "leave device and attention_backend at 'auto' to run on the CPU."
        )
    if config.device.startswith("cuda"):
        device = torch.device(config.device)
        if (device.index or 0) >= torch.cuda.device_count():
            raise ValueError(
                f"device={config.device!r}, but torch sees {torch.cuda.device_count()} GPUs. "
                f"Check the driver, and that torch ({torch.__version__}) is a CUDA build."
            )
        if config.attention_backend == "cpu":
            raise ValueError(f"attention_backend='cpu' cannot run on device={config.device!r}.")
        return device
    needs_cpu = config.attention_backend == "cpu" or config.quantization
    if config.device == "auto" and not needs_cpu and _gpu_works():
        return torch.device("cuda")
    if config.attention_backend == "triton":
        use_interpreter()
    return CPU


def _gpu_works() -> bool:
    if not torch.cuda.is_available():
        return False
    try:
        torch.ones(1, device="cuda").sum().item()
    except Exception as error:  # a card older than this build of torch, for one
        fall_back(f"The GPU cannot be used ({summarise(error)})", "Running on the CPU")
        return False
    return True


def choose_dtype(config: EngineConfig, device: torch.device, model_config: Any) -> torch.dtype:
    if config.dtype != "auto":
        dtype = getattr(torch, config.dtype)
    elif device.type == "cuda" and model_config.dtype in (torch.bfloat16, torch.float16):
        dtype = model_config.dtype
    else:
        dtype = torch.float32
    if dtype == torch.bfloat16 and is_older_than(AMPERE, device):
        if model_config.model_type.startswith(OVERFLOW_FLOAT16):
            fall_back("This GPU has no native bfloat16", "Using float32, as float16 overflows")
            return torch.float32
        remedy = "Using float16; if that overflows, pass dtype='float32'"
        fall_back("This GPU has no native bfloat16", remedy)
        return torch.float16
    return dtype


def keeps_quantized(config: EngineConfig, device: torch.device, pretrained: Pretrained) -> bool:
    """Whether a GGUF file's matrices are multiplied as they are stored, or first become floats."""
    has_kernels = device.type == "cpu" and config.attention_backend != "triton"
    wants_exact_values = config.dtype == "float32" and not config.quantization
    return pretrained.is_quantized and has_kernels and not wants_exact_values


def choose_kv_dtype(
    config: EngineConfig, device: torch.device, dtype: torch.dtype, keeps_quantized: bool = False
) -> torch.dtype:
    if config.kv_cache_dtype != "auto":
        return getattr(torch, config.kv_cache_dtype)
    if dtype == torch.float32:
        return torch.float16 if config.quantization or keeps_quantized else dtype
    # Our CPU kernels widen K/V to float32, so float16's three more bits of precision are free.
    return torch.float16 if uses_cpu_kernels(config, device) else dtype


def uses_cpu_kernels(config: EngineConfig, device: torch.device) -> bool:
    return device.type == "cpu" and config.attention_backend in ("auto", "cpu")


def choose_backend(
    config: EngineConfig,
    device: torch.device,
    dtype: torch.dtype,
    shape: ModelShape,
    keeps_quantized: bool = False,
) -> Backend:
    wanted = config.attention_backend
    kv_dtype = choose_kv_dtype(config, device, dtype, keeps_quantized)
    if wanted == "reference":
        return ReferenceBackend(device, dtype, kv_dtype, bool(config.quantization), keeps_quantized)
    if device.type == "cpu" and wanted != "triton":
        return _cpu_backend(config, dtype, kv_dtype, keeps_quantized)
    try:
        if wanted == "auto" and is_older_than(TURING, device):  # a failed compile can abort us
            raise RuntimeError("they need compute capability 7.5 and up")
        from minipaged_kernels.gpu.backend import TritonBackend

        backend = TritonBackend(device, dtype, kv_dtype)
        if device.type == "cuda":
            for kv_heads, head_size in set(shape.kv_shapes):
                check_kernels(backend, shape.heads, kv_heads, head_size, config.block_size)
        return backend
    except Exception as error:
        cause = f"The Triton kernels cannot be used here ({summarise(error)})"
        fall_back(cause, "Using the reference back end, which is right but much slower")
        return ReferenceBackend(device, dtype, kv_dtype)


def _cpu_backend(
    config: EngineConfig, dtype: torch.dtype, kv_dtype: torch.dtype, keeps_quantized: bool
) -> Backend:
    with collector_paused():
        from minipaged_kernels.cpu import CpuBackend
        from minipaged_kernels.cpu.self_check import choose_layer
        from minipaged_kernels.cpu.target import CONVERTS_FLOAT16

    if kv_dtype == torch.float16 and not CONVERTS_FLOAT16:
        if config.kv_cache_dtype == "float16":
            fall_back("This processor cannot convert float16", "Using a bfloat16 cache")
        kv_dtype = torch.bfloat16
    layer = choose_layer(dtype, bool(config.quantization), fall_back)
    gguf_layer = None
    if keeps_quantized:
        gguf_layer = layer if config.quantization else choose_layer(dtype, True, fall_back)
    return CpuBackend(dtype, kv_dtype, layer, gguf_layer)
