"""The user's own map-style dataset."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset, default_collate

from hpcpar.config import imports
from hpcpar.config.component import Component
from hpcpar.config.errors import InputError
from hpcpar.data.order import Indices, derive_seed
from hpcpar.data.source import Region, Source

_MOST_TO_SCAN = 2**28  # elements of input, to find the number of classes in a dataset that does not state it


def seed_everything(seed: int) -> None:
    """Seed the generators that users' code draws from on the CPU."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


@contextmanager
def _own_randomness() -> Iterator[None]:
    """Leave the generators as they were, so that reading data changes no dropout mask."""
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        random.setstate(states[1])
        np.random.set_state(states[2])


class OwnDataset(Source):
    ignores_labels = True

    def __init__(self, component: Component, split: str, seed: int) -> None:
        self._key = f"data.{split}"
        self._seed = seed, split
        with _own_randomness():
            seed_everything(seed)  # the same for each split, so that they agree on a random division of one dataset
            self._dataset = imports.call(imports.resolve(component.name, self._key), self._key, **component.args)
        if not (hasattr(self._dataset, "__len__") and hasattr(self._dataset, "__getitem__")):
            kind = type(self._dataset).__name__
            raise InputError(f"This returned a {kind}. Return a dataset with __len__ and __getitem__.", self._key)
        if hasattr(self._dataset, "read_region"):
            if not hasattr(self._dataset, "extent"):
                raise InputError("A dataset with read_region needs an extent too: the size of its images.", self._key)
            self.extent = tuple(self._dataset.extent)

    def __len__(self) -> int:
        return len(self._dataset)

    def read(self, indices: Indices, epoch: int, region: Region | None = None) -> tuple[Any, Any]:
        if type(self._dataset) is TensorDataset:
            return self._pair(self._dataset[torch.from_numpy(indices)])
        samples = []
        with _own_randomness():
            for index in indices.tolist():
                # A sample's random augmentation is then the same on every tile and stage, and in every layout.
                seed_everything(derive_seed(*self._seed, epoch, index))
                sample = self._dataset[index] if region is None else self._dataset.read_region(index, region)
                samples.append(self._pair(sample))
        try:
            return self._pair(default_collate(samples))
        except (TypeError, RuntimeError) as error:
            message = f"Its samples do not stack into a batch: {error}. Return tensors, each of the same shape."
            raise InputError(message, self._key) from None

    def classes(self) -> int | None:
        dataset = self._dataset
        if isinstance(stated := getattr(dataset, "num_classes", None), int):
            return stated
        if hasattr(dataset, "classes"):
            return dataset.classes if isinstance(dataset.classes, int) else len(dataset.classes)
        if self.extent:
            return None
        inputs, targets = self.read(np.arange(1), 0)
        if not isinstance(targets, torch.Tensor) or targets.is_floating_point():
            return None
        if len(self) * inputs.numel() > _MOST_TO_SCAN:
            return None
        batches = np.array_split(np.arange(len(self)), -(-len(self) // 256))
        return 1 + max(int(self.read(indices, 0)[1].max()) for indices in batches)

    def _pair(self, sample: Any) -> tuple[Any, Any]:
        if not isinstance(sample, tuple | list) or len(sample) != 2:
            raise InputError(
                f"A sample must be a pair (input, target), not a {type(sample).__name__} like this.", self._key
            )
        return sample[0], sample[1]
