"""Build every Triton kernel for real GPUs, with none present, and print what came out as JSON.

The launches are those of the real back end, compiled instead of run. This needs a process in which
the interpreter is off. With the argument "bulky", it builds shapes that strain shared memory.
"""

import itertools
import json
import random
import re
import subprocess
import sys
import tempfile
from functools import partial

import torch
import triton
from triton.backends.compiler import GPUTarget

from minipaged import learn
from minipaged.runner import flatten
from minipaged.sequence import Chunk, Sequence
from minipaged_kernels import Activation
from minipaged_kernels.gpu import attention, rowwise
from minipaged_kernels.gpu.backend import TritonBackend
from minipaged_kernels.gpu.self_check import _exercise

SHARED_KB = {75: 64, 80: 99, 90: 99}  # 99 is the least of any card since Ampere
DTYPES = [torch.float32, torch.float16, torch.bfloat16]

# dtype, the cache's dtype, heads, KV heads, head size and block size
BULKY = [
    (torch.float32, torch.float32, 8, 4, 256, 16),  # Gemma 2 and 3
    (torch.float32, torch.float32, 16, 1, 512, 1),  # Gemma 4
    (torch.float16, torch.float32, 8, 1, 512, 256),
    (torch.float16, torch.float16, 71, 1, 128, 5),  # a group as large as Falcon's
]

builds = {}  # one for each time that Triton compiled something that fits
refusals = []


class AbsentGpu:
    """As much of a driver as compiling needs. Its device number is its compute capability."""

    capability = None

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


class CompileOnly:
    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, grid):
        return partial(self.compile, grid=grid)

    def compile(self, *arguments, **options):
        """Refuses what does not fit, as Triton's launcher does."""
        compiled = self.kernel.warmup(*arguments, **options)
        needed, limit = compiled.metadata.shared, SHARED_KB[AbsentGpu.capability] * 1024
        if needed > limit:
            refusals.append(needed)
            raise triton.OutOfResources(needed, limit, "shared memory")
        builds[id(compiled)] = compiled, AbsentGpu.capability, arguments[0].dtype, options


def make_backend(dtype, kv_dtype=None):
    backend = TritonBackend(torch.device("cpu"), dtype, kv_dtype)
    is_t4 = AbsentGpu.capability == 75
    backend.programs, backend.tensor_cores = 160 if is_t4 else 528, not is_t4
    return backend


def attend(backend, head_size, spans):
    cache = backend.allocate_cache(1, 16, 8, head_size)
    chunks = [Chunk(Sequence([0] * b, block_table=[0] * -(-b // 16)), a, b) for a, b in spans]
    batch = flatten(chunks, 16).on(backend)
    qkv = torch.empty(len(batch.slots), 48 * head_size, dtype=backend.dtype)
    rotation = torch.empty(len(qkv), head_size)
    backend.attention(backend.write_cache(qkv, cache, batch, rotation), cache, batch, 0.1)


def describe(compiled, capability, dtype, constants):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    ptx = compiled.asm["ptx"]
    return {
        "kernel": compiled.name,
        "capability": capability,
        "dtype": str(dtype),
        "head_size": constants.get("HEAD_SIZE"),
        "rows": constants.get("ROWS"),
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": sum(map(int, re.findall(r"(?:STACK|LOCAL):(\d+)", usage))),
        "shared_memory": compiled.metadata.shared,
        "tensor_cores": "mma.sync" in ptx or "wgmma" in ptx,
        "tf32": "tf32" in ptx,
        "async_loads": "cp.async" in ptx,
    }


def compile_lesson_4():
    lesson = learn.Course().lesson(4, triton=True)
    kernel = lesson.attention_kernel
    lesson.attention_kernel = kernel if isinstance(kernel, CompileOnly) else CompileOnly(kernel)
    q, pool = torch.empty(3, 12, 64), torch.empty(8, 4, 12, 64)
    batch = lesson.flatten([(lesson.Sequence([1, 2, 3], 0, [5, 6]), 3)], 4)
    lesson.triton_attention(q, pool, pool, batch, 0.1)
    CompileOnly(lesson.gather_kernel)[(3,)](q, pool, batch.slots, SIZE=3, TILE=4)


def compile_usual_shapes():
    """Returns the number of builds that a start-up did not make."""
    AbsentGpu.capability = 75
    for dtype, head_size in [(torch.float16, 64), (torch.float16, 128), (torch.float32, 128)]:
        _exercise(make_backend(dtype), 32, 8, head_size, 16)
    compile_lesson_4()

    cases = [(torch.bfloat16, 64), (torch.bfloat16, 128), (torch.float16, 64), (torch.float16, 128)]
    rng, later_builds = random.Random(0), 0
    for AbsentGpu.capability in (80, 90):
        for dtype, head_size in [*cases, (torch.float32, 128)]:
            backend = make_backend(dtype)
            _exercise(backend, 32, 8, head_size, 16)  # what a start-up runs
            after_start = len(builds)
            for _ in range(100):
                count, longest = rng.randint(1, 40), rng.choice([1, 1, 16])
                starts = [rng.randrange(rng.choice([30, 3000])) for _ in range(count)]
                attend(backend, head_size, [(a, a + rng.randint(1, longest)) for a in starts])
            later_builds += len(builds) - after_start
        for activation in Activation:
            backend.activate(torch.empty(1, 64), activation, gated=False)
        compile_lesson_4()
    return later_builds


def compile_bulky_shapes():
    for AbsentGpu.capability in SHARED_KB:
        for dtype, kv_dtype, *shape in BULKY:
            _exercise(make_backend(dtype, kv_dtype), *shape)

    # Every group ends at one smallest tile. If that fits the largest head, every shape has a tile.
    *_, smallest = attention.list_tiles(4, 512, decode=True, is_float32=True)
    attention.list_tiles = lambda *_: [smallest]
    for AbsentGpu.capability, dtype, kv_dtype in itertools.product(SHARED_KB, DTYPES, DTYPES):
        if AbsentGpu.capability > 75 or dtype != torch.bfloat16:  # a T4 never computes in it
            attend(make_backend(dtype, kv_dtype), 512, [(0, 2)])


def main():
    triton.runtime.driver.set_active(AbsentGpu())
    for module, names in [
        (attention, ["attend", "merge"]),
        (rowwise, ["add_norm", "norm_heads", "activate", "write_cache"]),
    ]:
        for name in names:
            setattr(module, name, CompileOnly(getattr(module, name)))

    report = {"refusals": refusals}
    if "bulky" in sys.argv:
        compile_bulky_shapes()
    else:
        report["later_builds"] = compile_usual_shapes()
    print(json.dumps(report | {"builds": [describe(*build) for build in builds.values()]}))


if __name__ == "__main__":
    main()
