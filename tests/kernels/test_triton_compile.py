"""What the Triton compiler makes of the kernels for T4, A100 and H100. No GPU is needed."""

import json

import pytest

from minipaged_kernels.gpu import has_triton
from support.harness import run_python

pytestmark = [
    pytest.mark.exhaustive,
    pytest.mark.skipif(not has_triton(), reason="Triton exists for Linux only"),
]

KERNELS = {"attend", "merge", "add_norm", "norm_heads", "activate", "write_cache"}
LESSON_KERNELS = {"gather_kernel", "attention_kernel"}
SHARED_KB = {75: 64, 80: 99, 90: 99}  # 99 is the least of any card since Ampere


def compile_for_gpus(*arguments):
    run = run_python("-m", "support.compile_for_gpus", *arguments, TRITON_INTERPRET="0")
    assert run.returncode == 0, run.stderr[-3000:]
    return json.loads(run.stdout)


@pytest.fixture(scope="module")
def report():
    return compile_for_gpus()


@pytest.mark.parametrize("capability", SHARED_KB)
def test_every_kernel_compiles(report, capability):
    builds = [build for build in report["builds"] if build["capability"] == capability]
    assert {build["kernel"] for build in builds} == KERNELS | LESSON_KERNELS
    assert max(build["shared_memory"] for build in builds) <= SHARED_KB[capability] * 1024


def test_usual_shapes_get_their_first_tile(report):
    assert report["refusals"] == []


def test_large_heads_and_groups_get_a_tile_that_fits():
    """The build fails if a kernel is refused and has no smaller tile."""
    report = compile_for_gpus("bulky")
    assert report["refusals"]
    for capability in SHARED_KB:
        builds = [build for build in report["builds"] if build["capability"] == capability]
        assert {build["kernel"] for build in builds} == KERNELS
        assert {b["head_size"] for b in builds if b["kernel"] == "attend"} == {128, 256, 512}


def test_16_bit_attention_uses_tensor_cores_and_spills_nothing(report):
    builds = [b for b in report["builds"] if b["kernel"] == "attend" and "16" in b["dtype"]]
    builds = [build for build in builds if build["capability"] >= 80]
    assert len(builds) == 24  # prompt, decode and split; two dtypes, head sizes and cards
    assert {build["head_size"] for build in builds} == {64, 128}
    for build in builds:
        assert build["tensor_cores"] and build["async_loads"] and not build["spilled"], build


def test_attention_spills_nothing_on_a_t4(report):
    builds = [b for b in report["builds"] if b["kernel"] == "attend" and b["capability"] == 75]
    assert len(builds) == 9  # prompt, decode and split; float16 at two head sizes, and float32
    assert [build for build in builds if build["spilled"]] == []


def test_float32_attention_is_not_tf32(report):
    builds = [b for b in report["builds"] if b["kernel"] == "attend" and "32" in b["dtype"]]
    assert builds and not any(build["tf32"] or build["tensor_cores"] for build in builds)


def test_changing_lengths_compiles_nothing_after_the_start(report):
    assert report["later_builds"] == 0
