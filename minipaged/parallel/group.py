"""Collective operations between the ranks. If a rank is lost, they raise rather than hang."""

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

CONNECT_TIMEOUT = timedelta(seconds=60)
NO_TIMEOUT = timedelta(days=3650)  # a worker waits for as long as the server is idle
HEARTBEAT_TIMEOUT = timedelta(seconds=10)  # after which a rank counts as lost
POLL_INTERVAL = timedelta(seconds=0.5)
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
        self._gloo = gloo(dist.PrefixStore("steps", store), rank, size, CONNECT_TIMEOUT)
        self._heartbeat_gloo = gloo(
            dist.PrefixStore("heartbeat", store), rank, size, CONNECT_TIMEOUT
        )
        self._nccl: Any = None
        if device.type == "cuda":
            nccl = dist.ProcessGroupNCCL
            self._nccl = nccl(dist.PrefixStore("nccl", store), rank, size, nccl.Options())
        self._heartbeat_thread = threading.Thread(target=self._send_heartbeats, daemon=True)
        self._heartbeat_thread.start()

    def all_reduce(self, tensor: Tensor) -> None:
        if tensor.is_cuda:
            self._nccl.allreduce([tensor]).wait()  # makes the GPU's stream wait, not us
        else:
            self._wait(self._gloo.allreduce, tensor, dist.AllreduceOptions())

    def all_reduce_min(self, number: int) -> int:
        tensor, options = torch.tensor([number]), dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp.MIN  # type: ignore[assignment]
        self._wait(self._gloo.allreduce, tensor, options)
        return int(tensor)

    def all_equal(self, number: int) -> bool:
        least, most = self.all_reduce_min(number), -self.all_reduce_min(-number)
        return least == most

    def broadcast(self, tensor: Tensor) -> Tensor:
        """From rank 0."""
        self._wait(self._gloo.broadcast, tensor, dist.BroadcastOptions())
        return tensor

    def close(self) -> None:
        self._closing.set()  # from here on, a rank that leaves is not a loss
        if threading.current_thread() is not self._heartbeat_thread:
            self._heartbeat_thread.join()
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
        options.timeout = NO_TIMEOUT
        if self.is_lost:
            raise RankLostError
        work = operation([tensor], options)
        while not self.is_lost:
            is_over = work.is_completed()
            with suppress(RuntimeError):  # either it has failed, or it is not done yet
                work.wait(POLL_INTERVAL)
                return
            if is_over:
                self.declare_lost()
        raise RankLostError

    def _send_heartbeats(self) -> None:
        """A dead process closes its sockets, but only a timeout shows a dead host or network."""
        options = dist.AllreduceOptions()
        options.timeout = HEARTBEAT_TIMEOUT
        while True:
            num_closing = torch.tensor([int(self._closing.wait(HEARTBEAT_SECONDS))])
            try:
                self._heartbeat_gloo.allreduce([num_closing], options).wait()
            except RuntimeError:
                self.declare_lost()
                return
            if num_closing:
                return


@contextmanager
def on_loopback() -> Iterator[None]:
    """Left alone, ranks on one machine would listen on its public address."""
    addresses = psutil.net_if_addrs().items()
    names = [name for name, each in addresses if any(a.address == "127.0.0.1" for a in each)]
    variables = ["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"] if names else []
    unset = [variable for variable in variables if variable not in os.environ]
    for variable in unset:
        os.environ[variable] = names[0]
    try:
        yield
    finally:
        for variable in unset:
            del os.environ[variable]
