"""The user's own map-style dataset."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, TensorDataset, default_collate

from hpcpar.config import imports
from hpcpar.config.component import Component
from hpcpar.config.errors import InputError
from hpcpar.data.labels import Labels
from hpcpar.data.order import Indices, derive_seed
from hpcpar.data.source import Region, Source

_MOST_TO_SCAN = 2**28  # elements of input, to find the number of classes in a dataset that does not state it


def seed_everything(seed: int) -> None:
    """Seed the generators that users' code draws from on the CPU."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


@contextmanager
def _own_randomness() -> Iterator[Callable[[], bool]]:
    """Leave the generators as they were, so that reading data changes no dropout mask.

    It gives a function that tells, once all is read, whether Python's or NumPy's has moved.
    """
    ours, python = torch.get_rng_state(), random.getstate()
    numpy: Any = np.random.get_state()

    @cache
    def has_drawn() -> bool:
        now: Any = np.random.get_state()
        return now[2:] != numpy[2:] or now[1].tobytes() != numpy[1].tobytes() or random.getstate() != python

    try:
        yield has_drawn
    finally:
        torch.set_rng_state(ours)
        if has_drawn():
            random.setstate(python)
            np.random.set_state(numpy)


class OwnDataset(Source):
    ignores_labels = True

    def __init__(self, component: Component, split: str, seed: int, labels: Labels) -> None:
        self._labels = labels
        self._draws = False  # whether a sample has drawn from Python's or NumPy's generator
        self._key = f"data.{split}"
        self._seed = seed, split
        with _own_randomness():
            seed_everything(seed)  # the same for each split, so that they agree on a random division of one dataset
            self._dataset = imports.call(imports.resolve(component.name, self._key), self._key, **component.args)
        if not (hasattr(self._dataset, "__len__") and hasattr(self._dataset, "__getitem__")):
            kind = type(self._dataset).__name__
            raise InputError(f"This returned a {kind}. Return a dataset with __len__ and __getitem__.", self._key)
        if isinstance(self._dataset, IterableDataset):
            raise InputError("This returned an IterableDataset. Return a dataset that can be indexed.", self._key)
        self._is_tensors = self.is_pure = type(self._dataset) is TensorDataset
        if hasattr(self._dataset, "read_region"):
            if not hasattr(self._dataset, "extent"):
                raise InputError("A dataset with read_region needs an extent too: the size of its images.", self._key)
            self.extent = tuple(self._dataset.extent)

    def __len__(self) -> int:
        return len(self._dataset)

    def read(self, indices: Indices, epoch: int, region: Region | None = None) -> tuple[Any, Any]:
        if self._is_tensors:
            chosen = torch.from_numpy(indices)
            inputs, targets = self._pair(
                [each.index_select(0, chosen.to(each.device)) for each in self._dataset.tensors]
            )
        else:
            samples = self._samples(indices.tolist(), epoch, region)
            try:
                inputs, targets = default_collate(samples)
            except (TypeError, RuntimeError) as error:
                message = f"Its samples do not stack into a batch: {error}. Return tensors, each of the same shape."
                raise InputError(message, self._key) from None
        if self._labels.wanted and isinstance(targets, tuple | list) and isinstance(targets[0], str):
            raise InputError(f"A target is the text {targets[0]!r}. Return the number of its class.", self._key)
        return inputs, self._labels.tidy(inputs, targets, self._key)

    def _samples(self, indices: list[int], epoch: int, region: Region | None) -> list[tuple[Any, Any]]:
        """Each is read under a seed of its own, so its augmentation is the same on every tile and in every layout.

        Python's and NumPy's generators take longer to seed than most samples to read. They are left unseeded until a
        batch is seen to have drawn from them, and that batch is read again.
        """
        samples = []
        seed = seed_everything if self._draws else torch.default_generator.manual_seed
        with _own_randomness() as has_drawn:
            for index in indices:
                seed(derive_seed(*self._seed, epoch, index))
                sample = self._dataset[index] if region is None else self._dataset.read_region(index, region)
                samples.append(self._pair(sample))
            if self._draws or not has_drawn():
                return samples
        self._draws = True
        return self._samples(indices, epoch, region)

    def known_labels(self) -> Indices | None:
        if not self._is_tensors or len(self._dataset.tensors) != 2 or self._dataset.tensors[1][0].numel() != 1:
            return None
        return self._labels.tidy(None, self._dataset.tensors[1].flatten(), self._key).long().unique().cpu().numpy()

    def classes(self) -> int | None:
        dataset = self._dataset
        if isinstance(stated := getattr(dataset, "num_classes", None), int | np.integer):
            return int(stated)
        if hasattr(dataset, "classes"):
            return dataset.classes if isinstance(dataset.classes, int) else len(dataset.classes)
        if self.extent:
            return None
        inputs, targets = self.read(np.arange(1), 0)
        if not isinstance(targets, torch.Tensor) or targets.is_floating_point():
            return None
        if not self._is_tensors and len(self) * inputs.numel() > _MOST_TO_SCAN:
            return None
        batches = np.array_split(np.arange(len(self)), -(-len(self) // 256))
        found = [self.read(indices, 0)[1].long().unique() for indices in batches]
        return self._labels.count(torch.cat(found).unique().cpu().numpy())

    def _pair(self, sample: Any) -> tuple[Any, Any]:
        if not isinstance(sample, tuple | list) or len(sample) != 2:
            raise InputError(
                f"A sample must be a pair (input, target), not a {type(sample).__name__} like this.", self._key
            )
        return sample[0], sample[1]
