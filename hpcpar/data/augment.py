"""Random crops and flips, for a whole batch at once.

What happens to a sample follows from the seed, the epoch and its index, so all tiles, stages and layouts agree on it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only

from hpcpar.config.errors import InputError
from hpcpar.data.order import Indices, draws
from hpcpar.data.source import IGNORED, is_dense


@dataclass(frozen=True)
class Augmentation:
    crop: int
    flip: bool
    seed: int

    def __call__(self, inputs: Any, targets: Any, indices: Indices, epoch: int) -> tuple[torch.Tensor, Any]:
        if not (isinstance(inputs, torch.Tensor) and inputs.ndim in (4, 5)):
            message = "This needs samples that are images or volumes, channels first. Remove it."
            raise InputError(message, "data.augment")
        extent = tuple(inputs.shape[2:])
        chances = draws(indices, 1 + len(extent), "augment", self.seed, epoch).T
        flipped = torch.from_numpy((chances[0] < 0.5).nonzero()[0]) if self.flip else None
        offsets = torch.from_numpy((chances[1:] * (2 * self.crop + 1)).astype("int64"))

        def move(batch: torch.Tensor, fill: int) -> torch.Tensor:
            batch = _cropped(batch, self.crop, offsets, fill) if self.crop else batch
            return batch if flipped is None else batch.index_copy(0, flipped, batch.index_select(0, flipped).flip(-1))

        def follow(target: torch.Tensor) -> torch.Tensor:
            if not is_dense(target, extent):
                return target
            return move(target, 0) if target.is_floating_point() else move(target.long(), IGNORED)

        return move(inputs, 0), tree_map_only(torch.Tensor, follow, targets)


def _cropped(batch: torch.Tensor, margin: int, offsets: torch.Tensor, fill: int) -> torch.Tensor:
    """Each sample padded by `margin`, and cut back to its size at its own offsets, which are axes x samples."""
    axes = len(offsets)
    windows = F.pad(batch, (margin,) * 2 * axes, value=fill)
    for dim in range(batch.ndim - axes, batch.ndim):
        windows = windows.unfold(dim, batch.shape[dim], 1)
    # A view of every possible crop: samples x offsets x channels x pixels.
    windows = windows.movedim(tuple(range(batch.ndim - axes, batch.ndim)), tuple(range(1, 1 + axes)))
    return windows[(torch.arange(len(batch)), *offsets)]
