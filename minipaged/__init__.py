"""minipaged: a compact LLM serving engine built on PagedAttention.

The names below are the public interface. Each is imported on first use, so that
`minipaged --help` does not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from minipaged.api.async_llm import AsyncLLM
    from minipaged.api.llm import LLM
    from minipaged.outputs import (
        BeamSearchOutput,
        BeamSearchSequence,
        CompletionOutput,
        EngineStats,
        FunctionCall,
        Logprob,
        RequestOutput,
        ToolCall,
    )
    from minipaged.sampling.params import BeamSearchParams, SamplingParams
    from minipaged.sampling.structured import StructuredOutputsParams

__all__ = [
    "LLM",
    "AsyncLLM",
    "BeamSearchOutput",
    "BeamSearchParams",
    "BeamSearchSequence",
    "CompletionOutput",
    "EngineStats",
    "FunctionCall",
    "Logprob",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "ToolCall",
]

_MODULES = {
    "LLM": "api.llm",
    "AsyncLLM": "api.async_llm",
    "BeamSearchParams": "sampling.params",
    "SamplingParams": "sampling.params",
    "StructuredOutputsParams": "sampling.structured",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'minipaged' has no attribute {name!r}")
    return getattr(import_module(f"minipaged.{_MODULES.get(name, 'outputs')}"), name)


def __dir__() -> list[str]:
    return __all__
