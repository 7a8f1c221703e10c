"""The CPU kernels as other machines build and run them. Most tests need a fresh process."""

import errno
import os
import re
import shutil

import numba
import numpy as np
import pytest
from numba.core.caching import IndexDataCacheFile

from minipaged_kernels.cpu import jit
from minipaged_kernels.cpu.target import FEATURES, IS_ARM, WIDTH
from support.harness import ROOT, harsh_llm, run_python

SLOW, EXHAUSTIVE = pytest.mark.slow, pytest.mark.exhaustive
OTHER_WIDTHS = [width for width in (8, 16, 32) if width != WIDTH]

FIRST_CALL = """
import numba, torch
from minipaged_kernels.cpu import CpuBackend
CpuBackend().linear(torch.ones(3, 3))(torch.ones(1, 3).numpy())
print(numba.get_num_threads(), torch.get_num_threads())
"""

KERNEL_TESTS = """
import numba, pytest
status = pytest.main([
    "-q", "-p", "no:cacheprovider", "-m", "not hub", "-k", "not reference",
    "tests/kernels/test_cpu_kernels.py",
    "tests/kernels/test_cpu_formats.py",
    "tests/kernels/test_gguf_kernels.py",
    "tests/kernels/test_cpu_stealing.py",
    "tests/kernels/test_hybrid_kernels.py",
    "tests/engine/test_same_bits.py",
    "tests/runner/test_formats.py",
    "tests/models/test_hybrids.py::test_as_a_draft_model",
    "tests/models/test_hybrids.py::test_gemma_4_with_experts_loads_in_int8",
])
from minipaged_kernels.cpu.target import WIDTH
print(int(status), WIDTH, numba.threading_layer())
"""

ASSEMBLY = """
import numba, numpy as np, sys
from minipaged_kernels.cpu import formats
from minipaged_kernels.cpu.matmul import matmul
from minipaged_kernels.cpu.quantized_matmul import quantized_matmul
panels, x = np.empty((1, 1, 1), getattr(formats, sys.argv[1])), np.empty((1, 1), np.float32)
kernel, arguments, numbers = matmul, (panels, x[0], x, x, 1), np.empty(1, np.int64)
if sys.argv[1] == "INT8":
    kernel, arguments = quantized_matmul, (panels[None], numbers, x[0], x[None], numbers, x, 1)
signature = tuple(map(numba.typeof, arguments))
kernel.serial.compile(signature)  # never run, since this processor may lack the instruction
print(kernel.serial.inspect_asm(signature))
"""

IMITATE_VNNI = """
from minipaged_kernels.cpu import products, quantized, self_check

def unsigned_by_signed(b, x, w, sums):
    for shift in (24, 16, 8, 0):
        x_byte, w_byte = (b.shl(each, each.type(shift)) for each in (x, w))
        sums = b.add(sums, b.mul(b.ashr(x_byte, x.type(24)), b.lshr(w_byte, w.type(24))))
    return sums

products.INT8 = products.Product("an imitation", unsigned_by_signed, weight_offset=128)
self_check.check_layer(quantized.IntegerLinear)
"""

AVX2 = "+avx,+avx2,+fma,+f16c"
AVX512 = AVX2 + ",+avx512f,+avx512bw,+avx512vl"


@pytest.mark.exhaustive
@pytest.mark.parametrize("width", OTHER_WIDTHS)
def test_other_vector_widths_under_the_workqueue_layer(width):
    """Where AVX-512 is the usual build, 16 lanes are built as for a processor with AVX2 alone."""
    target = {"MINIPAGED_VECTOR_WIDTH": str(width)}
    if width == 16 and "avx512f" in FEATURES:
        target = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": AVX2}
    run = run_python("-c", KERNEL_TESTS, NUMBA_THREADING_LAYER="workqueue", **target)
    assert run.stdout.split()[-3:] == ["0", str(width), "workqueue"], run.stdout[-3000:]


@pytest.mark.skipif(IS_ARM, reason="compiles for x86-64")
@pytest.mark.parametrize(
    ("features", "format_name", "instruction"),
    [
        pytest.param(AVX2 + ",+avxvnni", "INT8", r"\{vex\}\s+vpdpbusd.*ymm", marks=SLOW),
        pytest.param(AVX2, "INT8", r"vpmaddubsw.*ymm", marks=EXHAUSTIVE),
        pytest.param(AVX512, "INT8", r"vpmaddubsw.*zmm", marks=EXHAUSTIVE),
        pytest.param(AVX512 + ",+avx512vnni", "INT8", r"vpdpbusd.*zmm", marks=EXHAUSTIVE),
        pytest.param(AVX512 + ",+avx512bf16", "BFLOAT16_PAIRS", "vdpbf16ps.*zmm", marks=EXHAUSTIVE),
    ],
)
def test_each_processor_gets_its_instruction(features, format_name, instruction, tmp_path):
    target = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features}
    run = run_python("-c", ASSEMBLY, format_name, NUMBA_CACHE_DIR=str(tmp_path), **target)
    assert run.returncode == 0, run.stderr
    assert re.search(instruction, run.stdout)


@pytest.mark.exhaustive
@pytest.mark.skipif("avx512bw" not in FEATURES, reason="runs as processors with fewer instructions")
@pytest.mark.parametrize("features", [AVX512, "+sse2"], ids=["without VNNI", "without FMA or F16C"])
def test_quantised_products_on_older_processors(features, tmp_path):
    target = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features}
    arguments = "-q", "-p", "no:cacheprovider", "tests/kernels/test_gguf_kernels.py"
    run = run_python("-m", "pytest", *arguments, NUMBA_CACHE_DIR=str(tmp_path), **target)
    assert run.returncode == 0, run.stdout[-3000:]


@pytest.mark.exhaustive
def test_vnnis_unsigned_weights_through_an_imitation(tmp_path):
    run = run_python("-c", IMITATE_VNNI, NUMBA_CACHE_DIR=str(tmp_path))
    assert run.returncode == 0, run.stderr


def test_a_warm_start_compiles_nothing_and_leaves_numbas_library_unloaded(tiny_folder):
    harsh_llm(tiny_folder)  # warms the cache, if nothing has yet
    script = f"""
import sys
from numba.core import event
with event.install_recorder("numba:compile") as recorder:
    from minipaged import LLM, SamplingParams
    llm = LLM({str(tiny_folder)!r}, device="cpu")
    llm.generate(["a", "a longer prompt"] * 9, SamplingParams(top_k=5, top_p=0.9))
print(len(recorder.buffer), "numba.np.arraymath" in sys.modules)
"""
    run = run_python("-c", script)
    assert run.stdout.split() == ["0", "False"], run.stderr
    assert "Compiling" not in run.stderr


@pytest.fixture
def package(tmp_path):
    """A copy of the kernels, with nothing compiled."""
    source, ignored = ROOT / "kernels" / "minipaged_kernels", shutil.ignore_patterns("__pycache__")
    return shutil.copytree(source, tmp_path / source.name, ignore=ignored)


def edit(path):
    path.write_bytes(path.read_bytes() + b"# edited\n")


def test_the_cache_key_covers_what_the_kernels_import_and_nothing_else(package):
    kernels = set(package.glob("cpu/*.py"))
    text = "".join(path.read_text("utf-8") for path in kernels)
    imported = set(re.findall(r"^ *(?:from|import) minipaged_kernels\.?(\w*)", text, re.M))
    imported -= {"cpu", "machine"}  # the number of cores is not compiled in
    hashed = set()
    for path in package.rglob("*.py"):
        before = jit.cache_key(package)
        edit(path)
        if jit.cache_key(package) != before:
            hashed.add(path)
    assert hashed == kernels | {package / f"{name}.py" for name in imported}


def test_a_kernel_is_cached_under_the_key():
    key = jit.cache_key(ROOT / "kernels" / "minipaged_kernels")
    assert jit._jit(double, parallel=False).py_func.__qualname__ == f"double_serial_{key}"


@pytest.mark.exhaustive
def test_editing_a_helper_recompiles_with_a_notice_and_editing_a_gpu_kernel_does_not(package):
    def compiles():
        run = run_python("-c", FIRST_CALL, PYTHONPATH=str(package.parent))
        assert run.returncode == 0, run.stderr
        return "Compiling the CPU kernels" in run.stderr

    assert compiles()
    edit(package / "gpu" / "attention.py")
    assert not compiles()
    edit(package / "cpu" / "tile.py")
    assert compiles()


@pytest.mark.slow
def test_kernels_run_with_no_folder_to_cache_in():
    run = run_python("-c", FIRST_CALL, NUMBA_CACHE_LOCATOR_CLASSES="ZipCacheLocator")
    assert run.returncode == 0, run.stderr
    assert "set NUMBA_CACHE_DIR" in run.stderr


def test_omp_num_threads_holds_for_numba_and_torch():
    assert run_python("-c", FIRST_CALL, OMP_NUM_THREADS="1").stdout.split() == ["1", "1"]


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs affinity masks")
def test_the_affinity_mask_limits_the_threads():
    pin = "import os, torch; os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})"
    assert run_python("-c", pin + FIRST_CALL).stdout.split() == ["1", "1"]


@pytest.mark.parametrize("is_writable", [True, False])
@pytest.mark.parametrize("kept", [0, 0.5])
@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_damaged_cache_is_compiled_again(tmp_path, monkeypatch, suffix, kept, is_writable):
    def compiles():
        numbers, jitted = np.ones(1), jit._jit(double, parallel=False)
        jitted(numbers)
        assert numbers == [2]
        return not jitted.stats.cache_hits

    def disk_is_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    assert [compiles(), compiles()] == [True, False]
    (path,) = tmp_path.rglob(f"*.{suffix}")
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    if not is_writable:
        monkeypatch.setattr(IndexDataCacheFile, "_open_for_write", disk_is_full)
    assert [compiles(), compiles()] == [True, not is_writable]


def double(numbers):
    numbers[0] *= 2
