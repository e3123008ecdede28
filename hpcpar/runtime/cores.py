"""How many threads a rank should run."""

from __future__ import annotations

import os
import socket
from collections import Counter
from collections.abc import Iterable
from pathlib import Path


def machine() -> str:
    """The same for all processes that share cores, even in containers with host names of their own."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:
        return socket.gethostname()


def allowed_cores() -> frozenset[int]:
    return frozenset(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def thread_count(mine: frozenset[int], on_machine: Iterable[frozenset[int]], granted: int | None, workers: int) -> int:
    """A rank's part of the cores that it may run on, within what Slurm granted, less one for each loader worker."""
    sharers = Counter(core for cores in on_machine for core in cores)
    part = int(sum(1 / sharers[core] for core in mine) + 1e-6)
    return max(min(part, granted or part) - workers, 1)
