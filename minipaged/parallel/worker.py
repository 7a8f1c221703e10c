"""The program of a local worker."""

import json
import logging
import os
import sys
import threading
import time
from contextlib import suppress

import psutil


def exit_with_parent(pid: int) -> None:
    """It polls: on Windows, a thread that waits on a pipe can deadlock the import of NumPy."""
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    os._exit(0)


def main() -> None:
    spec = json.loads(sys.argv[1])
    threading.Thread(target=exit_with_parent, args=[spec["parent"]], daemon=True).start()
    import torch
    import torch.distributed as dist

    from minipaged.config import EngineConfig
    from minipaged.loading.pretrained import Pretrained
    from minipaged.parallel.group import NO_TIMEOUT
    from minipaged.parallel.ranks import Launch, serve_as_worker
    from minipaged.runner.devices import choose_device

    logging.getLogger("minipaged").setLevel(logging.ERROR)  # rank 0 logs the same messages
    config, rank = EngineConfig(**spec["config"]), spec["rank"]
    device = choose_device(config)
    pretrained = Pretrained.open(
        spec["model"], config.revision, config.trust_remote_code, config.model_impl
    )
    store = dist.FileStore(spec["store"], config.tensor_parallel_size)
    store.set(f"ready/{rank}", "")
    store.wait(["go"], NO_TIMEOUT)
    with torch.no_grad():
        launch = Launch(config, pretrained, device, *spec["sizes"])
        serve_as_worker(launch, store, rank, rank, config.tensor_parallel_size)


if __name__ == "__main__":
    main()
