"""Starting the ranks: as workers on this machine, or as the processes that torchrun has made."""

import copy
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from minipaged.config import EngineConfig
from minipaged.loading.pretrained import Pretrained
from minipaged.parallel.group import Group, RankLostError, on_loopback
from minipaged.parallel.lockstep import LeadRunner, run_worker_loop
from minipaged.parallel.shards import Share, load_share
from minipaged.runner import Runner
from minipaged.runner.devices import choose_dtype, keeps_quantized
from minipaged.runner.sizing import NO_DRAFT, DraftBytes
from minipaged.runner.startup import start_runner

START_SECONDS = 300  # for a worker's imports; loading the weights has no limit
EXIT_SECONDS = 5


@dataclasses.dataclass(frozen=True)
class Launch:
    """The settings that every rank starts with."""

    config: EngineConfig
    pretrained: Pretrained
    device: torch.device  # the first on this machine
    token_budget: int
    max_model_len: int
    draft: DraftBytes = NO_DRAFT  # a draft model is not split: rank 0 runs it

    def join(
        self, store: Any, rank: int, local_rank: int, local_ranks: int, on_loss: Callable[[], None]
    ) -> tuple[Runner, Group]:
        """Every rank runs this at the same time."""
        device, size = self.device, self.config.tensor_parallel_size
        if device.type == "cuda":
            device = torch.device("cuda", (device.index or 0) + local_rank)
        group = Group(store, rank, size, device, on_loss)
        try:
            if not group.all_equal(self._checksum()):
                raise ValueError("The ranks were started with different models or options.")
            shape = self.pretrained.shape
            share = Share(shape, rank, size, group.all_reduce)
            runner = start_runner(
                self.config,
                self.pretrained,
                device,
                self.token_budget,
                self.max_model_len,
                self.draft,
                load=partial(load_share, share=share),
                local_ranks=local_ranks,
                agree=group.all_reduce_min,
            )
            return runner, group
        except BaseException:
            group.on_loss = lambda: None  # so that a worker reports its own error before it exits
            group.close()
            raise

    def _checksum(self) -> int:
        """Of everything on which the ranks must agree."""
        config, shape = self.config, self.pretrained.shape
        formats = config.dtype, config.kv_cache_dtype, config.quantization
        sizes = config.block_size, self.token_budget, self.max_model_len
        settings = shape, self.device.type, formats, sizes, self._fingerprint()
        return zlib.crc32(repr(settings).encode())

    def _fingerprint(self) -> list[float]:
        """Enough of the weights to tell a model from its fine-tuned twin."""
        checkpoint = self.pretrained.checkpoint()
        names = [name for name in ("norm.weight", "ln_f.weight") if name in checkpoint]
        numbers = [number for name in names for number in checkpoint.take(name).float().tolist()]
        adapter = self.pretrained.adapter  # it seldom changes a norm
        return [*numbers, zlib.crc32(adapter.path.read_bytes()) if adapter else 0]


def start_ranks(
    config: EngineConfig,
    pretrained: Pretrained,
    device: torch.device,
    token_budget: int,
    max_model_len: int,
    draft: DraftBytes = NO_DRAFT,
) -> Runner:
    """Returns on rank 0 alone. Under torchrun, the other ranks serve it here, and then exit."""
    size, most = config.tensor_parallel_size, pretrained.shape.kv_heads
    if not (pretrained.definition and pretrained.definition.tensor_parallel_plan):
        kind = pretrained.config.model_type
        raise ValueError(f"model_type {kind!r} cannot be split. Leave tensor_parallel_size at 1.")
    if size > most:
        raise ValueError(
            f"Each rank needs a KV head, and this model has {most}. "
            f"tensor_parallel_size can be from 1 to {most}."
        )
    if not keeps_quantized(config, device, pretrained):  # there, "float32" would expand the file
        dtype = choose_dtype(config, device, pretrained.config)
        config = dataclasses.replace(config, dtype=str(dtype))
    launch = Launch(config, pretrained, device, token_budget, max_model_len, draft)
    is_torchrun = int(os.environ.get("WORLD_SIZE", 1)) > 1 and "MASTER_ADDR" in os.environ
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if is_torchrun else size
    if device.type == "cuda" and (device.index or 0) + local_ranks > torch.cuda.device_count():
        raise ValueError(
            f"{local_ranks} ranks need a GPU each, and torch sees {torch.cuda.device_count()}."
        )
    return _under_torchrun(launch, local_ranks) if is_torchrun else _with_local_workers(launch)


def serve_as_worker(
    launch: Launch, store: Any, rank: int, local: int, local_ranks: int
) -> NoReturn:
    def exit_on_loss() -> None:
        print(f"error: rank {rank}: {RankLostError()}", file=sys.stderr, flush=True)
        os._exit(1)  # the main thread may be waiting in a kernel

    runner, group = launch.join(store, rank, local, local_ranks, exit_on_loss)
    run_worker_loop(group, runner)
    group.close()
    sys.exit(0)


def _under_torchrun(launch: Launch, local_ranks: int) -> Runner:
    size, world = launch.config.tensor_parallel_size, int(os.environ["WORLD_SIZE"])
    if world != size:
        raise ValueError(f"torchrun started {world} ranks, but tensor_parallel_size is {size}.")
    store, rank, _ = next(dist.rendezvous("env://"))
    attempt = store.add(f"minipaged/starts/{rank}", 1)  # a restart must not find old addresses
    store = dist.PrefixStore(f"minipaged/{attempt}", store)
    if rank > 0:
        serve_as_worker(launch, store, rank, int(os.environ.get("LOCAL_RANK", 0)), local_ranks)
    return LeadRunner(*launch.join(store, 0, 0, local_ranks, lambda: None), lambda: None)


def _with_local_workers(launch: Launch) -> Runner:
    size = launch.config.tensor_parallel_size
    with ExitStack() as clean_up, on_loopback():
        folder = clean_up.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        threads = _share_cores(size, clean_up)
        spec = _describe(launch, Path(folder))
        workers = [_spawn({**spec, "rank": rank}, threads, clean_up) for rank in range(1, size)]
        store = dist.FileStore(spec["store"], size)

        def kill_workers() -> None:
            for worker in workers:
                worker.kill()

        try:
            _wait_until_ready(store, workers)
        except BaseException:
            kill_workers()
            raise
        store.set("go", "")
        runner, group = launch.join(store, 0, 0, size, kill_workers)
        return LeadRunner(runner, group, clean_up.pop_all().close)


def _wait_until_ready(store: Any, workers: list[subprocess.Popen[bytes]]) -> None:
    deadline = time.monotonic() + START_SECONDS
    while not store.check([f"ready/{rank}" for rank in range(1, len(workers) + 1)]):
        if any(worker.poll() is not None for worker in workers):
            raise RankLostError
        if time.monotonic() > deadline:
            raise TimeoutError(f"A tensor-parallel worker did not start in {START_SECONDS} s.")
        time.sleep(0.05)


def _share_cores(ranks: int, clean_up: ExitStack) -> int:
    """Threads spin while they wait, so all ranks together may have only one for each core."""
    from minipaged_kernels.cpu.jit import thread_count

    before = min(thread_count(), torch.get_num_threads())
    threads = max(1, before // ranks)
    torch.set_num_threads(threads)
    # An older engine may be closed first, and restore more threads than this one found.
    clean_up.callback(lambda: torch.set_num_threads(max(before, torch.get_num_threads())))
    return threads


def _describe(launch: Launch, folder: Path) -> dict[str, Any]:
    source, origin = launch.pretrained.named_source, launch.pretrained.origin
    config = dataclasses.replace(
        launch.config, tokenizer=None, speculative_config=None, override_generation_config=None
    )
    if source:
        name, config.revision = source.name, source.revision
    else:  # a model in our memory reaches the workers as a file
        shallow_copy = copy.copy(origin)  # saving rewrites a model's config
        shallow_copy.config = copy.deepcopy(origin.config)
        name = str(folder / "model")
        shallow_copy.save_pretrained(name)
    config.device = str(launch.device)
    sizes = [launch.token_budget, launch.max_model_len]
    return {"model": name, "config": vars(config), "sizes": sizes, "store": str(folder / "store")}


def _spawn(spec: dict[str, Any], threads: int, clean_up: ExitStack) -> subprocess.Popen[bytes]:
    """A fresh interpreter: multiprocessing would run the user's script or notebook again."""
    argument = json.dumps({**spec, "parent": os.getpid()}, default=int)
    command = [sys.executable, "-m", "minipaged.parallel.worker", argument]
    settings = {"OMP_NUM_THREADS": str(threads), "PYTHONPATH": os.pathsep.join(sys.path)}
    # In a session of its own, it gets no Ctrl-C. It leaves when this process does.
    worker = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, env=os.environ | settings, start_new_session=True
    )

    def stop_worker() -> None:
        with suppress(subprocess.TimeoutExpired):
            worker.wait(timeout=EXIT_SECONDS)
        worker.kill()
        worker.wait()

    clean_up.callback(stop_worker)
    return worker
