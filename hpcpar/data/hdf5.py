"""Images or volumes in one HDF5 file. Only the region that a rank needs is read from it."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import h5py
import numpy as np
import numpy.typing as npt
import torch

from hpcpar.config.errors import InputError, suggest
from hpcpar.config.schema import Section
from hpcpar.config.values import Count
from hpcpar.data.order import Indices
from hpcpar.data.source import Region, Source

_MOST_CHANNELS_UNASKED = 4  # an end dimension up to this long is taken for channels
_MOST_TO_SCAN = 2**28  # labels, to find the number of classes


class Hdf5Arguments(Section):
    inputs: str = "images"
    targets: str = "labels"
    channels_last: bool | None = None
    classes: Count | None = None


class Hdf5(Source):
    extent: tuple[int, ...]
    ignores_labels = True

    def __init__(self, group: h5py.Group, arguments: Hdf5Arguments) -> None:
        self._inputs, self._targets = (_dataset(group, arguments, key) for key in ("inputs", "targets"))
        self._classes = arguments.classes
        shape, name = self._inputs.shape, self._inputs.name
        if len(shape) not in (3, 4, 5) or self._targets.shape[:1] != shape[:1]:
            raise InputError(
                f"{name} has the shape {shape}, and {self._targets.name} {self._targets.shape}. "
                "Both must count samples first, and the inputs must be images or volumes.",
                "data.root",
            )
        self._last = len(shape) > 3 and _channels_last(name, shape, arguments.channels_last)
        self.extent = shape[1:] if len(shape) == 3 else self._without_channels(shape)
        targets = self._targets.shape
        self._dense = self.extent in (targets[1:], self._without_channels(targets))

    def __len__(self) -> int:
        return len(self._inputs)

    def read(self, indices: Indices, epoch: int, region: Region | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        region = region or (slice(None),) * len(self.extent)
        pixels = self._read_images(self._inputs, indices, region)
        if pixels.ndim == len(self.extent) + 1:
            pixels = pixels[:, None]
        inputs = torch.from_numpy(pixels.astype(np.float64 if pixels.dtype.itemsize == 8 else np.float32))
        if pixels.dtype.kind == "u" and pixels.dtype.itemsize <= 2:
            inputs /= np.iinfo(pixels.dtype).max
        if self._dense:
            targets = self._read_images(self._targets, indices, region)
        else:
            targets = np.stack([self._targets[index] for index in indices])
        if targets.dtype.kind == "f":
            return inputs, torch.from_numpy(targets.astype(np.float64 if targets.dtype.itemsize == 8 else np.float32))
        labels = torch.from_numpy(targets.astype(np.int64))
        is_column = labels.ndim == (len(self.extent) + 2 if self._dense else 2) and labels.shape[1] == 1
        return inputs, labels[:, 0] if is_column else labels

    def classes(self) -> int | None:
        if self._classes or self._targets.dtype.kind == "f" or self._targets.size > _MOST_TO_SCAN:
            return self._classes
        return int(self._targets[:].max()) + 1

    def _without_channels(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape[1:-1] if self._last else shape[2:]

    def _read_images(self, dataset: h5py.Dataset, indices: Indices, region: Region) -> npt.NDArray[Any]:
        """With the channels, if there are any, first."""
        if self._last and dataset.ndim > len(region) + 1:
            return np.moveaxis(np.stack([dataset[(index, *region)] for index in indices]), -1, 1)
        return np.stack([dataset[(index, ..., *region)] for index in indices])


def open_hdf5(path: Path, arguments: Hdf5Arguments) -> dict[str, Hdf5]:
    try:
        file = h5py.File(path, "r", locking=False)  # many ranks read it, perhaps from a file system without locks
    except OSError as error:
        raise InputError(f"Cannot open {path} as HDF5: {error}", "data.root") from None
    groups = {split: file[split] for split in ("train", "val", "test") if isinstance(file.get(split), h5py.Group)}
    return {
        split: Hdf5(group, arguments) for split, group in (groups if "train" in groups else {"train": file}).items()
    }


def _dataset(group: h5py.Group, arguments: Hdf5Arguments, key: str) -> h5py.Dataset:
    name = getattr(arguments, key)
    if not isinstance(dataset := group.get(name), h5py.Dataset):
        raise InputError(f"There is no dataset {name} in {group.name}. {suggest(name, group)}", f"data.args.{key}")
    if dataset.dtype.kind not in "buif":
        raise InputError(f"{dataset.name} holds {dataset.dtype}, not numbers.", f"data.args.{key}")
    return dataset


def _channels_last(name: str, shape: tuple[int, ...], stated: bool | None) -> bool:
    if stated is not None:
        return stated
    first, last = (length <= _MOST_CHANNELS_UNASKED for length in (shape[1], shape[-1]))
    if first == last:
        message = f"{name} has the shape {shape}, whose channels could be first or last. Set this to true or false."
        raise InputError(message, "data.args.channels_last")
    return last
