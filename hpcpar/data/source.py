"""What every source of samples offers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from hpcpar.data.order import Indices

Region = tuple[slice, ...]  # of an image: one slice for each dimension after the channels

IGNORED = -100  # the label that torch's losses leave out


class Source(ABC):
    """One split of a dataset."""

    # What `normalize: true` means: a mean and a standard deviation for each channel. None if it means nothing to do.
    statistics: tuple[list[float], list[float]] | None = None
    extent: tuple[int, ...] | None = None  # the size of every image, in a source that can read regions
    ignores_labels: bool = False  # whether some labels may be IGNORED

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, indices: Indices, epoch: int, region: Region | None = None) -> tuple[Any, Any]:
        """A batch of inputs and one of targets. The same arguments give the same batch on every rank.

        Only a source with an `extent` is given a region. It cuts the inputs to it, and targets that are images too.
        """

    @abstractmethod
    def classes(self) -> int | None: ...

    def labels(self, indices: Indices) -> torch.Tensor | None:
        """The targets alone, in a source that has them without its inputs. They are never images."""
        return None


class LabelledSource(Source):
    """Whole images, each with the number of its class."""

    def __init__(self, labels: npt.ArrayLike, classes: int) -> None:
        self._labels = np.asarray(labels, dtype=np.int64)
        self._classes = classes

    @abstractmethod
    def images(self, indices: Indices) -> torch.Tensor: ...

    def labels(self, indices: Indices) -> torch.Tensor:
        return torch.from_numpy(self._labels[indices])

    def __len__(self) -> int:
        return len(self._labels)

    def read(self, indices: Indices, epoch: int, region: Region | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        return self.images(indices), self.labels(indices)

    def classes(self) -> int:
        return self._classes


def is_dense(targets: Any, extent: tuple[int, ...]) -> bool:
    """Whether there is a target for each pixel."""
    return isinstance(targets, torch.Tensor) and targets.ndim > len(extent) and targets.shape[-len(extent) :] == extent
