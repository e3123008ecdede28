"""Reads a rank's batches, itself or through worker processes."""

from __future__ import annotations

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from multiprocessing.util import Finalize
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from hpcpar.data.order import Indices
from hpcpar.data.split import Batch, Split, Window

Splits = dict[str, Split]


class Request(NamedTuple):
    """For one micro-batch."""

    split: str
    epoch: int
    positions: Indices
    inputs: bool  # whether they are needed
    targets: bool
    window: Window | None


@dataclass
class Reader:
    open: Callable[[], Splits]
    splits: Splits | None

    def __getstate__(self) -> dict[str, Any]:
        """A worker opens the data for itself: a file or slide that another process opened is not safe to read."""
        return {**vars(self), "splits": None}

    def __getitem__(self, requests: list[Request]) -> list[Batch]:
        return [self._read(request) for request in requests]

    def _read(self, request: Request) -> Batch:
        if not len(request.positions) or not (request.inputs or request.targets):
            return Batch()
        if self.splits is None:
            self.splits = self.open()
        split = self.splits[request.split]
        batch = (split.read if request.inputs else split.read_targets)(request.positions, request.epoch, request.window)
        return batch if request.targets else batch._replace(targets=None)


class Loader:
    def __init__(self, reader: Reader, workers: int, pin_memory: bool) -> None:
        self._reader = reader
        self._queue = _Queue()
        self._workers: DataLoader[Any] | None = None
        if workers:
            leaving = multiprocessing.get_context("spawn").RawValue("b", 0)
            Finalize(None, setattr, (leaving, "value", 1), exitpriority=100)  # before Python terminates its children
            self._workers = DataLoader(
                reader,  # type: ignore[arg-type]
                batch_size=None,
                collate_fn=list,
                sampler=self._queue,
                num_workers=workers,
                pin_memory=pin_memory,
                persistent_workers=True,
                worker_init_fn=partial(_outlast_sigterm, leaving),
                multiprocessing_context="spawn",  # a fork is not safe once MPI, CUDA or gloo has started
                generator=torch.Generator(),  # or it would draw from the one that dropout uses
            )

    def read(self, requests: Iterable[list[Request]]) -> Iterator[list[Batch]]:
        """Workers read ahead. Calling this again drops whatever they had read for the last call."""
        if self._workers is None:
            return map(self._reader.__getitem__, requests)
        self._queue.requests = requests
        return iter(self._workers)


def _outlast_sigterm(leaving: Any, worker: int) -> None:
    """Slurm signals every process, and the rank may need a few more batches before it can save."""
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0) if leaving.value else None)


class _Queue:
    def __init__(self) -> None:
        self.requests: Iterable[list[Request]] = ()

    def __iter__(self) -> Iterator[list[Request]]:
        return iter(self.requests)
