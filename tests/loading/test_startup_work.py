"""Work that a start does not do."""

import gc

import pytest
import torch

from minipaged.loading.gc_pause import collector_paused
from minipaged_kernels.matrices import stack
from support.harness import run_python

COMMAND = """
import atexit, gc, sys

def note(phase, info):
    for name in ("torch", "transformers"):
        if name in sys.modules and getattr(sys.modules[name].__spec__, "_initializing", False):
            during.add(name)

def report():
    heavy = {"transformers.modeling_utils", "peft"} & sys.modules.keys()
    is_frozen = gc.get_freeze_count() > 10**5 or "triton" in sys.modules
    print(sorted(during), sorted(heavy), gc.isenabled(), is_frozen)

during = set()
gc.callbacks.append(note)
atexit.register(report)
from minipaged.cli import main
main()
"""


@pytest.mark.slow
def test_a_command_imports_no_model_code_and_collects_nothing_meanwhile(tiny_folder):
    flags = "--model", tiny_folder, "--max-tokens", 1, "--device", "cpu"
    run = run_python("-c", COMMAND, "generate", "Hi", *flags)
    assert run.stdout.endswith("[] [] True True\n"), run.stdout + run.stderr


def test_the_collector_is_left_as_it_was_found():
    frozen = gc.get_freeze_count()  # by conftest.py
    with pytest.raises(ValueError), collector_paused():
        assert not gc.isenabled()
        raise ValueError([[] for _ in range(10**5)])
    assert gc.isenabled() and gc.get_freeze_count() > frozen / 2
    gc.disable()
    try:
        with collector_paused():
            pass
        assert not gc.isenabled()
    finally:
        gc.enable()


def test_what_a_small_program_has_frozen_stays_frozen():
    program = """
import gc
from minipaged.loading.gc_pause import collector_paused
gc.freeze()
frozen = gc.get_freeze_count()
with collector_paused():
    objects = [[] for _ in range(10**5)]
print(gc.get_freeze_count() > frozen / 2)
"""
    assert run_python("-c", program).stdout == "True\n"


@pytest.mark.parametrize("dtypes", [[torch.bfloat16] * 2, [torch.bfloat16, torch.float32]], ids=str)
def test_stacking_keeps_every_bit(dtypes):
    matrices = [torch.randn(8, 3).to(dtype).T for dtype in dtypes]
    stacked = stack(matrices)
    assert stacked.dtype == dtypes[1] and torch.equal(stacked, torch.cat(matrices))
