"""Rank 0 broadcasts each step, and every rank runs it on its own part of the same blocks."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import IntEnum
from typing import get_args, get_type_hints

import numpy as np
import torch

from minipaged.engine.interrupts import defer_interrupts
from minipaged.memory.manager import Move
from minipaged.parallel.group import Group, RankLostError
from minipaged.runner import Runner
from minipaged.runner.graphs import on_device
from minipaged.runner.mover import Mover
from minipaged.sequence import Chunk
from minipaged_kernels import Array, Backend, Batch

MOVE_KINDS = get_args(get_type_hints(Move)["kind"])
MOST_COLUMNS = len(Batch._fields)


class Command(IntEnum):
    RUN = 0
    MOVE = 1
    RESERVE = 2
    STOP = 3
    KEEP = 4  # a batch, until the one that comes with RUN completes the step


def send(group: Group, command: Command, *columns: object) -> None:
    """Two tensors: the command with its columns' lengths, then the columns end to end."""
    flat = [np.ravel(np.asarray(column, np.int64)) for column in columns]
    lengths = [len(column) for column in flat] + [0] * (MOST_COLUMNS - len(flat))
    group.broadcast(torch.tensor([command, *lengths]))
    if flat:
        group.broadcast(torch.from_numpy(np.concatenate(flat)))


def run_worker_loop(group: Group, runner: Runner) -> None:
    """Every rank but 0 carries out rank 0's commands until it is told to stop."""
    batches: list[Batch] = []
    while True:
        header = group.broadcast(torch.empty(1 + MOST_COLUMNS, dtype=torch.int64))
        command, *lengths = header.tolist()
        if command == Command.STOP:
            return
        columns = group.broadcast(torch.empty(sum(lengths), dtype=torch.int64)).split(lengths)
        if command == Command.RESERVE:
            runner.mover.reserve_host_blocks(int(columns[0]))
        elif command == Command.MOVE:
            moves = columns[0].view(-1, 3).tolist()
            runner.mover.move([Move(MOVE_KINDS[kind], *blocks) for kind, *blocks in moves])
        else:
            batch = Batch(*(column.clone() for column in columns))
            tables = batch.block_tables.view(len(batch.context_lens), -1)
            batches.append(batch._replace(block_tables=tables).on(runner.backend))
            if command == Command.RUN:
                with on_device(runner.backend.device):
                    runner.forward(batches)
                batches = []


class LeadRunner(Runner):
    """Rank 0's runner. It takes over the model and the pool of `own`, which has started alone."""

    def __init__(self, own: Runner, group: Group, clean_up: Callable[[], None]) -> None:
        self.model, self.backend, self.caches = own.model, own.backend, own.caches
        self.num_blocks, self.block_size = own.num_blocks, own.block_size
        self.bytes_per_block, self.layout = own.bytes_per_block, own.layout
        self.own, self.group = own, group
        self.mover = _LeadMover(own.backend, own.mover.pools, group)
        self._stop = weakref.finalize(self, _stop, group, clean_up)  # also at exit

    def run(self, chunks: list[Chunk]) -> Array:
        with _in_lockstep(self.group), on_device(self.backend.device):
            batches = self.own.batches(chunks)
            for batch in batches:
                send(self.group, Command.RUN if batch is batches[-1] else Command.KEEP, *batch)
            return self.own.forward([batch.on(self.backend) for batch in batches])

    def logits(self, hidden: Array, rows: list[int]) -> torch.Tensor:
        logits = super().logits(hidden, rows)
        if logits.is_cuda:
            torch.cuda.synchronize(logits.device)
        self.check_health()  # an aborted NCCL sum ends as if nothing were wrong
        return logits

    def check_health(self) -> None:
        if self.group.is_lost:
            raise RankLostError

    def close(self) -> None:
        self._stop()
        super().close()
        self.own.close()


class _LeadMover(Mover):
    def __init__(self, backend: Backend, arrays: list[Array], group: Group) -> None:
        super().__init__(backend, arrays)
        self.group = group

    def reserve_host_blocks(self, count: int) -> None:
        with _in_lockstep(self.group):
            send(self.group, Command.RESERVE, count)
        super().reserve_host_blocks(count)

    def move(self, moves: list[Move]) -> None:
        if moves:
            rows = [(MOVE_KINDS.index(kind), source, target) for kind, source, target in moves]
            with _in_lockstep(self.group):
                send(self.group, Command.MOVE, rows)
            super().move(moves)


@contextmanager
def _in_lockstep(group: Group) -> Iterator[None]:
    """A rank that leaves a step early is out of sync for good, so Ctrl-C is deferred."""
    with defer_interrupts():
        try:
            yield
        except BaseException:
            group.declare_lost()
            raise


def _stop(group: Group, clean_up: Callable[[], None]) -> None:
    with suppress(RankLostError):
        send(group, Command.STOP)
    group.close()
    clean_up()
