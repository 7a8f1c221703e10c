"""What the lessons use.

Each name is imported on first use. So `minipaged lessons` does not wait for torch, and lesson 4 can
set Triton up before Transformers imports it.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from minipaged.learn import baselines, diagrams, pictures, simulator
    from minipaged.learn.course import Course
    from minipaged.learn.environment import import_triton, model_name, triton_device
    from minipaged.learn.exercises import check
    from minipaged.learn.lab.decoder import Decoder, Job, Layer, load
    from minipaged.learn.lab.display import show, show_source
    from minipaged.learn.lab.ladder import climb_ladder
    from minipaged.learn.lab.plug import Attention, BlockAllocator, Kernel, Policy, engine_with
    from minipaged.learn.lab.run import Run, check_parity, run_engine
    from minipaged.learn.lab.serving import local_server
    from minipaged.learn.released import lesson
    from minipaged.learn.running_lesson import start
    from minipaged_kernels.cpu.ceilings import measure_ceilings

__all__ = [
    "Attention",
    "BlockAllocator",
    "Course",
    "Decoder",
    "Job",
    "Kernel",
    "Layer",
    "Policy",
    "Run",
    "baselines",
    "check",
    "check_parity",
    "climb_ladder",
    "diagrams",
    "engine_with",
    "import_triton",
    "lesson",
    "load",
    "local_server",
    "measure_ceilings",
    "model_name",
    "pictures",
    "run_engine",
    "show",
    "show_source",
    "simulator",
    "start",
    "triton_device",
]

_NAMES_BY_MODULE = {
    "course": ["Course"],
    "lab.decoder": ["Decoder", "Job", "Layer", "load"],
    "lab.display": ["show", "show_source"],
    "environment": ["import_triton", "model_name", "triton_device"],
    "exercises": ["check"],
    "lab.ladder": ["climb_ladder"],
    "lab.plug": ["Attention", "BlockAllocator", "Kernel", "Policy", "engine_with"],
    "released": ["lesson"],
    "running_lesson": ["start"],
    "lab.run": ["Run", "check_parity", "run_engine"],
    "lab.serving": ["local_server"],
}


def __getattr__(name: str) -> Any:
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    if name == "measure_ceilings":
        return import_module("minipaged_kernels.cpu.ceilings").measure_ceilings
    if name in __all__:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
