"""All the ranks of a job, joined.

torch's default group is always gloo, and carries bookkeeping on the CPU. Tensors of the model travel in groups that
`split` makes, on NCCL where each rank has a GPU of its own.
"""

from __future__ import annotations

import os
import socket
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from hpcpar.runtime import cores
from hpcpar.runtime.channel import Channel
from hpcpar.runtime.clock import Clock
from hpcpar.runtime.device import Binding
from hpcpar.runtime.errors import RunError
from hpcpar.runtime.group import Group

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

# The supervisor notices dead ranks, so this need only outlast the longest honest wait, such as a peer's slow start.
_PATIENCE = timedelta(hours=2)


def rendezvous(channel: Channel, supervisor_address: str, rank: int) -> dist.Store:
    """Rank 0 opens a store on a port that the system picks, and the supervisor tells the others where it is."""
    if rank == 0:
        loopback = supervisor_address.startswith("127.")
        server = socket.create_server((supervisor_address if loopback else "", 0), backlog=socket.SOMAXCONN)
        port = server.getsockname()[1]
        store = dist.TCPStore(
            supervisor_address if loopback else "127.0.0.1",
            port,
            is_master=True,
            timeout=_PATIENCE,
            wait_for_workers=False,
            master_listen_fd=server.detach(),
        )
        channel.send("store", port=port)
        channel.receive()
        return store
    where = channel.receive()
    return dist.TCPStore(where["address"], where["port"], timeout=_PATIENCE)


class World:
    def __init__(
        self, store: dist.Store, rank: int, size: int, binding: Binding, clock: Clock, mpi: Intracomm | None = None
    ) -> None:
        self.launched_as = rank  # the launcher's number for this process, which logs and metrics go by
        self.binding = binding
        self.device = binding.device
        self.clock = clock
        self.mpi = mpi
        self.store = store
        self._join(rank, size)
        self._require_own_gpus()

    def renumber(self, rank: int) -> None:
        """Take another place in the layout. All ranks do so together, and all their groups end."""
        size = self.everyone.size
        self.close()
        self.store = dist.PrefixStore("renumbered", self.store)
        self._join(rank, size)

    def _join(self, rank: int, size: int) -> None:
        dist.init_process_group("gloo", store=self.store, rank=rank, world_size=size, timeout=_PATIENCE)
        self.rank = rank
        self.everyone = Group(range(size), rank, dist.group.WORLD if size > 1 else None, self.clock)
        self._handles: dict[str, dict[frozenset[int], Any]] = {}

    def split(self, partition: Iterable[Sequence[int]], on_host: bool = False) -> Group:
        """Make groups and return this rank's, or one of it alone. Every rank must ask for the same groups."""
        backend = "gloo" if on_host else self.binding.backend
        handles = self._handles.setdefault(backend, {})
        mine: tuple[int, ...] = (self.rank,)
        for ranks in map(tuple, partition):
            if len(ranks) > 1 and frozenset(ranks) not in handles:
                handles[frozenset(ranks)] = dist.new_group(sorted(ranks), timeout=_PATIENCE, backend=backend)
            if self.rank in ranks:
                mine = ranks
        group = Group(mine, self.rank, handles.get(frozenset(mine)), self.clock)
        # NCCL needs every rank of a group in its first operation, which a halo exchange would not give it.
        group.wait_for_all(self.device)
        return group

    def gather(self, content: Any) -> list[Any]:
        """Every rank's object, on every rank."""
        contents: list[Any] = [None] * self.everyone.size
        dist.all_gather_object(contents, content)
        return contents

    def tell(self, content: Any) -> Any:
        """The first rank's object, on every rank."""
        contents = [content]
        dist.broadcast_object_list(contents)
        return contents[0]

    def set_threads(self, granted: int | None, workers: int) -> None:
        """Run as many threads as this rank has cores to itself, unless OMP_NUM_THREADS says otherwise."""
        machine, mine = cores.machine(), cores.allowed_cores()
        nearby = [theirs for where, theirs in self.gather((machine, mine)) if where == machine]
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(cores.thread_count(mine, nearby, granted, workers))

    def close(self) -> None:
        self.everyone.wait_for_all(self.device)
        dist.destroy_process_group()

    def _require_own_gpus(self) -> None:
        gpus = self.gather((cores.machine(), self.binding.hardware))
        if self.binding.backend == "nccl" and (first := gpus.index(gpus[self.rank])) != self.rank:
            raise RunError(
                f"Ranks {first} and {self.rank} were given the same GPU. Check gpus_per_node and gpu_request in the "
                "site file. If they are meant to share it, set resources.gpus_per_rank to 1/2."
            )
