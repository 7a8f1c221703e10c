"""The ranks' connections. Only tensors cross them, and no wait outlasts a lost rank."""

import ctypes
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

CONNECT = timedelta(seconds=60)
FOR_EVER = timedelta(days=3650)  # a worker waits for as long as the server is idle
SILENCE = timedelta(seconds=10)  # after which a rank counts as lost
LOOK_UP = timedelta(seconds=0.5)
HEARTBEAT_SECONDS = 1


class RankLostError(ConnectionError):
    def __init__(self) -> None:
        super().__init__("A tensor-parallel rank has died or stopped answering. Start again.")


class Group:
    """Groups of our own rather than torch's default one, which may be the user's."""

    def __init__(
        self, store: Any, rank: int, size: int, device: torch.device, on_loss: Callable[[], None]
    ) -> None:
        self.rank, self.size, self.on_loss = rank, size, on_loss
        self.is_lost = False
        self._closing = threading.Event()
        gloo: Any = dist.ProcessGroupGloo
        self._gloo = gloo(dist.PrefixStore("steps", store), rank, size, CONNECT)
        self._pulse = gloo(dist.PrefixStore("pulse", store), rank, size, CONNECT)
        self._nccl: Any = None
        if device.type == "cuda":
            nccl = dist.ProcessGroupNCCL
            self._nccl = nccl(dist.PrefixStore("nccl", store), rank, size, nccl.Options())
        self._heart = threading.Thread(target=self._beat, daemon=True)
        self._heart.start()

    def add_up(self, tensor: Tensor) -> None:
        if tensor.is_cuda:
            self._nccl.allreduce([tensor]).wait()  # makes the GPU's stream wait, not us
        else:
            self._wait(self._gloo.allreduce, tensor, dist.AllreduceOptions())

    def least(self, number: int) -> int:
        tensor, options = torch.tensor([number]), dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp.MIN  # type: ignore[assignment]
        self._wait(self._gloo.allreduce, tensor, options)
        return int(tensor)

    def broadcast(self, tensor: Tensor) -> Tensor:
        """From rank 0."""
        self._wait(self._gloo.broadcast, tensor, dist.BroadcastOptions())
        return tensor

    def stop_beating(self) -> None:
        """From here on, a rank that leaves is not a loss."""
        self._closing.set()

    def close(self) -> None:
        self.stop_beating()
        if threading.current_thread() is not self._heart:
            self._heart.join()
        if self._nccl:
            self._nccl.abort()

    def declare_lost(self) -> None:
        if not self.is_lost:
            self.is_lost = True
            # Never destroyed: that would wait for operations which cannot finish now.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._gloo))
            if self._nccl:
                self._nccl.abort()
            self.on_loss()

    def _wait(self, operation: Callable[..., Any], tensor: Tensor, options: Any) -> None:
        options.timeout = FOR_EVER
        work = None if self.is_lost else operation([tensor], options)
        while work and not self.is_lost:
            is_over = work.is_completed()
            with suppress(RuntimeError):  # either it has failed, or it is not done yet
                work.wait(LOOK_UP)
                return
            if is_over:
                self.declare_lost()
        raise RankLostError

    def _beat(self) -> None:
        """A process that dies closes its sockets. A host that dies, or a cut cable, is silent."""
        options = dist.AllreduceOptions()
        options.timeout = SILENCE
        while True:
            num_closing = torch.tensor([int(self._closing.wait(HEARTBEAT_SECONDS))])
            try:
                self._pulse.allreduce([num_closing], options).wait()
            except RuntimeError:
                return self.declare_lost()
            if num_closing:
                return None


@contextmanager
def on_loopback() -> Iterator[None]:
    """Left alone, ranks on one machine would listen on its public address."""
    addresses = psutil.net_if_addrs().items()
    names = [name for name, each in addresses if any(a.address == "127.0.0.1" for a in each)]
    unset = {"GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"} - os.environ.keys() if names else set()
    os.environ.update(dict.fromkeys(unset, names[0]))
    try:
        yield
    finally:
        for variable in unset:
            del os.environ[variable]
