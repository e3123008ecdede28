"""Dynamic batch sizes (Ye et al., arXiv 2007.11831): faster replicas take more of each global batch.

Gradients are weighted by samples, so shares change who computes what, and never the result.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import torch

from hpcpar.parallel.replicas.shares import Shares, apportion
from hpcpar.runtime.group import Group

_WORTH_MOVING = 0.05  # the least gain in step time for which shares change; below it lies noise


def rebalance(sizes: Sequence[int], speeds: Sequence[float]) -> tuple[int, ...]:
    """Shares in proportion to each replica's samples a second, if the slowest replica would finish sooner with them."""

    def slowest(shares: Sequence[int]) -> float:
        return max(share / speed for share, speed in zip(shares, speeds, strict=True))

    proposed = apportion(sum(sizes), speeds, least=1)
    return tuple(proposed if slowest(proposed) < (1 - _WORTH_MOVING) * slowest(sizes) else sizes)


class DynamicShares(Shares):
    def __init__(self, batch: int, replicas: int, every: int | Literal["epoch"], everyone: Group) -> None:
        super().__init__(batch, replicas)
        self._every = every
        self._everyone = everyone
        self._steps = self._samples = 0
        self._seconds = self._counted_until = 0.0

    def start_epoch(self) -> None:
        if self._every == "epoch" and self._steps:
            self._rebalance()
        self._counted_until = self._busy_seconds()  # validation lies between epochs, and does not count

    def after_step(self, samples: int) -> None:
        self._steps += 1
        now = self._busy_seconds()
        if self._steps > 1:  # the first step also warms up libraries and caches
            self._samples += samples
            self._seconds += now - self._counted_until
        self._counted_until = now
        if self._every != "epoch" and self._steps % self._every == 0:
            self._rebalance()

    def _busy_seconds(self) -> float:
        """Waiting is left out: with it, all replicas would seem equally slow."""
        seconds = self._everyone.clock.seconds()
        return seconds["compute"] + seconds["data"]

    def _rebalance(self) -> None:
        speed = self._samples / self._seconds if self._samples else 0.0
        measured = self._everyone.all_gather(torch.tensor([speed], dtype=torch.float64))
        speeds = measured.view(len(self.sizes), -1).amin(1).tolist()  # a replica is as fast as its slowest rank
        if min(speeds) > 0:
            self.sizes = rebalance(self.sizes, speeds)
            self._samples, self._seconds = 0, 0.0
