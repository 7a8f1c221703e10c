"""What the lessons stand on. It imports Transformers late, so lesson 4 can set Triton up first."""

from minipaged.learn import baselines, pictures, simulator
from minipaged.learn.course import lesson, model_name, triton_device
from minipaged.learn.decoder import Decoder, Job, Layer, load
from minipaged.learn.display import show, show_source
from minipaged.learn.exercises import check
from minipaged.learn.ladder import climb_ladder
from minipaged.learn.plug import Attention, BlockAllocator, Policy, engine_with
from minipaged.learn.run import Run, check_parity, run_engine
from minipaged.learn.serving import local_server

__all__ = [
    "Attention",
    "BlockAllocator",
    "Decoder",
    "Job",
    "Layer",
    "Policy",
    "Run",
    "baselines",
    "check",
    "check_parity",
    "climb_ladder",
    "engine_with",
    "lesson",
    "load",
    "local_server",
    "model_name",
    "pictures",
    "run_engine",
    "show",
    "show_source",
    "simulator",
    "triton_device",
]
