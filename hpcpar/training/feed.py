"""A rank's micro-batches, step by step: its replica's share of each global batch, on its device, cut to its tile."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from hpcpar.config.experiment import Experiment
from hpcpar.data.loader import Loader, Request
from hpcpar.data.order import epoch_order
from hpcpar.parallel.replicas.shares import Shares
from hpcpar.runtime.clock import Clock


@dataclass(frozen=True)
class Portion:
    """One replica's part of one global batch. The lists have an entry for each micro-batch."""

    global_samples: int
    sizes: list[int]
    inputs: list[Any]
    targets: list[Any]

    @property
    def samples(self) -> int:
        return sum(self.sizes)


@dataclass(frozen=True)
class Feed:
    experiment: Experiment
    lengths: dict[str, int]  # of each split
    loader: Loader
    shares: Shares
    replica: int
    place_inputs: Callable[[Any], Any]
    place_targets: Callable[[Any], Any]
    clock: Clock

    def steps(self, split: str) -> int:
        return -(-self.lengths[split] // self.experiment.train.batch_size)

    def portions(self, split: str, epoch: int) -> Iterator[Portion]:
        """Every replica gets one for every global batch, even if it is empty."""
        experiment, batch = self.experiment, self.experiment.train.batch_size
        order = epoch_order(self.lengths[split], experiment.seed, epoch, experiment.data.shuffle and split == "train")

        def request(step: int) -> Request:
            positions = order[step * batch : (step + 1) * batch]
            parts = self.shares.divide(len(positions))
            start = sum(parts[: self.replica])
            return Request(split, epoch, positions[start : start + parts[self.replica]])

        planned = None
        for step in range(self.steps(split)):
            with self.clock.section("data"):
                if planned != self.shares.sizes:  # what was read ahead under other shares is of no use
                    planned = self.shares.sizes
                    ahead, due = itertools.tee(map(request, range(step, self.steps(split))))
                    batches = self.loader.read(ahead)
                inputs, targets = next(batches)
                portion = self._divide(inputs, targets, len(next(due).positions), min(batch, len(order) - step * batch))
            yield portion

    def _divide(self, inputs: Any, targets: Any, samples: int, global_samples: int) -> Portion:
        size = -(-self.shares.sizes[self.replica] // self.experiment.parallel.pipeline.microbatches)
        starts = range(0, samples, size)
        return Portion(
            global_samples,
            [min(size, samples - start) for start in starts],
            [self.place_inputs(_rows(inputs, start, size, samples)) for start in starts],
            [self.place_targets(_rows(targets, start, size, samples)) for start in starts],
        )


def _rows(batch: Any, start: int, count: int, of: int) -> Any:
    # Copies: views would share a version counter, and a model that changes its input in place would trip over it.
    return batch if count >= of else tree_map_only(torch.Tensor, lambda t: t[start : start + count].clone(), batch)
