"""Parameter averaging over MPI: every replica trains alone for a round, and then all take the mean of their weights.

The parameters live in one flat buffer, which MPI sums in place. Optimiser state stays local.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

import torch

from hpcpar.parallel.replicas.flat import Flat, by_type
from hpcpar.parallel.replicas.sync import Buffers, Sync
from hpcpar.runtime.clock import Clock

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm, Op

_MOST_ELEMENTS = 2**28  # in one call: many MPI libraries count in 32 bits


class Averaging:
    def __init__(
        self,
        parameters: Sequence[torch.Tensor],
        buffers: Buffers,
        every: int | Literal["epoch"],
        within: Sync,
        communicator: Intracomm,
        clock: Clock,
    ) -> None:
        """`within` syncs the ranks of this replica. `communicator` joins this rank's twins in the other replicas."""
        self._flats = [Flat(kind) for kind in by_type(p for p in parameters if p.requires_grad)]
        self._buffers = buffers
        self._every = every
        self._within = within
        self._communicator = communicator
        self._clock = clock
        self._steps = self._samples = 0  # in this round
        self._move_parameters_in()

    def after_backward(self) -> None:
        self._within.after_backward()

    def after_step(self, samples: int) -> None:
        self._steps += 1
        self._samples += samples
        if self._steps == self._every:
            self._average()

    def after_epoch(self) -> None:
        if self._steps:
            self._average()
        self._within.after_epoch()

    @torch.no_grad()
    def _average(self) -> None:
        from mpi4py import MPI

        total = torch.tensor([self._samples])
        with self._clock.section("idle"):  # the first collective is where a replica waits for slower ones
            self._reduce(total, MPI.SUM)
        weight = self._samples / int(total)
        with self._clock.section("comm"):
            self._move_parameters_in()
            for flat in self._flats:
                self._reduce(flat.buffer.mul_(weight), MPI.SUM)
            for kind in by_type(self._buffers()):
                self._average_buffers(kind, weight)
        self._steps = self._samples = 0

    def _average_buffers(self, buffers: list[torch.Tensor], weight: float) -> None:
        """Statistics are averaged, counters take the largest value, and what all replicas agree on stays exact."""
        from mpi4py import MPI

        wide = torch.float64 if buffers[0].is_floating_point() or buffers[0].is_complex() else torch.int64
        parts = [torch.view_as_real(buffer) if buffer.is_complex() else buffer for buffer in buffers]
        values = torch.cat([part.reshape(-1) for part in parts]).to("cpu", wide)
        result = self._reduce(values.clone(), MPI.MAX)
        if wide.is_floating_point:
            agreed = self._reduce(values.clone(), MPI.MIN) == result
            result = result.where(agreed, self._reduce(values * weight, MPI.SUM))
        for part, chunk in zip(parts, result.split([part.numel() for part in parts]), strict=True):
            part.copy_(chunk.view(part.shape))

    def _move_parameters_in(self) -> None:
        """Once is nearly always enough, but cuDNN's recurrent layers move their weights to a buffer of their own."""
        for flat in self._flats:
            for parameter, view in zip(flat.tensors, flat.views, strict=True):
                if parameter.data_ptr() != view.data_ptr():
                    parameter.data = view.copy_(parameter.detach())

    def _reduce(self, tensor: torch.Tensor, operation: Op) -> torch.Tensor:
        from mpi4py import MPI

        for chunk in tensor.split(_MOST_ELEMENTS):
            host = chunk.cpu()  # the same memory, unless the tensor is on a GPU
            self._communicator.Allreduce(MPI.IN_PLACE, host.numpy(), operation)
            if host is not chunk:
                chunk.copy_(host)
        size = self._communicator.Get_size()
        self._clock.bytes_sent += 2 * tensor.nbytes * (size - 1) // size
        return tensor
