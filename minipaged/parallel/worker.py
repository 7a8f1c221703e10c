"""The program of a local worker."""

import json
import logging
import os
import sys
import threading


def exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # nothing is ever sent: this returns when the pipe closes
    os._exit(0)


def main() -> None:
    threading.Thread(target=exit_with_parent, daemon=True).start()
    import torch
    import torch.distributed as dist

    from minipaged.config import EngineConfig
    from minipaged.models.loading import Pretrained
    from minipaged.parallel.group import NO_TIMEOUT
    from minipaged.parallel.ranks import Launch, serve_as_worker
    from minipaged.runner.devices import choose_device

    logging.getLogger("minipaged").setLevel(logging.ERROR)  # rank 0 logs the same messages
    spec = json.loads(sys.argv[1])
    config, rank = EngineConfig(**spec["config"]), spec["rank"]
    device = choose_device(config)
    pretrained = Pretrained.open(spec["model"], config.revision, config.trust_remote_code)
    store = dist.FileStore(spec["store"], config.tensor_parallel_size)
    store.set(f"ready/{rank}", "")
    store.wait(["go"], NO_TIMEOUT)
    with torch.no_grad():
        launch = Launch(config, pretrained, device, *spec["sizes"])
        serve_as_worker(launch, store, rank, rank, config.tensor_parallel_size)


if __name__ == "__main__":
    main()
