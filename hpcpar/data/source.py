"""What every source of samples offers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from hpcpar.data.order import Indices


class Source(ABC):
    """One split of a dataset."""

    # What `normalize: true` means: a mean and a standard deviation for each channel. None if it means nothing to do.
    statistics: tuple[list[float], list[float]] | None = None

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, indices: Indices, epoch: int) -> tuple[Any, Any]:
        """A batch of inputs and one of targets. The same arguments give the same batch on every rank."""

    def read_targets(self, indices: Indices, epoch: int) -> Any:
        """For ranks that need no inputs. A source that can skip them should."""
        return self.read(indices, epoch)[1]

    @abstractmethod
    def classes(self) -> int | None: ...


class LabelledSource(Source):
    """Images, each with the number of its class."""

    def __init__(self, labels: npt.ArrayLike, classes: int) -> None:
        self._labels = np.asarray(labels, dtype=np.int64)
        self._classes = classes

    @abstractmethod
    def images(self, indices: Indices) -> torch.Tensor: ...

    def __len__(self) -> int:
        return len(self._labels)

    def read(self, indices: Indices, epoch: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.images(indices), self.read_targets(indices, epoch)

    def read_targets(self, indices: Indices, epoch: int) -> torch.Tensor:
        return torch.from_numpy(self._labels[indices])

    def classes(self) -> int:
        return self._classes
