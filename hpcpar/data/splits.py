"""The experiment's `data` section, opened: its splits, each cut to its limit, resized and normalised."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from hpcpar.config.errors import InputError
from hpcpar.config.experiment import Component, Data, Normalize
from hpcpar.config.schema import validate_part
from hpcpar.data.order import Indices, subset
from hpcpar.data.own import OwnDataset
from hpcpar.data.public import open_public
from hpcpar.data.source import Source
from hpcpar.data.synthetic import Synthetic, SyntheticArguments

_HELD_OUT = 10  # one training sample in so many validates, where the test split must not


@dataclass(frozen=True)
class Split:
    source: Source
    indices: Indices  # the samples of the source that are in use
    size: tuple[int, ...] | None = None
    statistics: tuple[torch.Tensor, torch.Tensor] | None = None
    rgb: bool = False  # whether grey images are repeated into three channels

    def __len__(self) -> int:
        return len(self.indices)

    def read(self, positions: Indices, epoch: int) -> tuple[Any, Any]:
        inputs, targets = self.source.read(self.indices[positions], epoch)
        if self.size and tuple(_images(inputs, "size").shape[2:]) != self.size:
            if isinstance(targets, torch.Tensor) and targets.ndim > 2 and targets.shape[-2:] == inputs.shape[2:]:
                targets = _resize(targets, self.size)
            inputs = _resize(inputs, self.size)
        if self.statistics:
            mean, std = self.statistics
            if len(mean) not in (1, channels := _images(inputs, "normalize").shape[1]) or len(std) not in (1, channels):
                raise InputError(
                    f"The images have {channels} channels. Give one value, or one for each.", "data.normalize"
                )
            inputs = (inputs - mean.to(inputs.dtype)).div_(std.to(inputs.dtype))
        if self.rgb and isinstance(inputs, torch.Tensor) and inputs.ndim == 4 and inputs.shape[1] == 1:
            inputs = inputs.repeat(1, 3, 1, 1)
        return inputs, targets

    def read_targets(self, positions: Indices, epoch: int) -> Any:
        if self.size and isinstance(self.source, OwnDataset):  # a mask is resized with its image
            return self.read(positions, epoch)[1]
        return self.source.read_targets(self.indices[positions], epoch)


def open_splits(data: Data, seed: int, rgb: bool) -> dict[str, Split]:
    """`train`, and `val` and `test` where there are such."""
    splits = _built_in(data, seed) if data.name else {}
    for name, component in (("train", data.train), ("val", data.val), ("test", data.test)):
        if isinstance(component, Component):
            splits[name] = _whole(OwnDataset(component, name, seed))
    for name, split in splits.items():
        if not len(split):
            raise InputError(f"The {name} split has no samples.", f"data.{name}")
    statistics = _statistics(data.normalize, splits["train"].source)
    return {
        name: replace(
            split,
            indices=subset(split.indices, data.limit if name == "train" else data.eval_limit, seed, name),
            size=data.size,
            statistics=statistics,
            rgb=rgb,
        )
        for name, split in splits.items()
    }


def _whole(source: Source) -> Split:
    return Split(source, np.arange(len(source)))


def _built_in(data: Data, seed: int) -> dict[str, Split]:
    splits = {name: _whole(source) for name, source in _sources(data, seed).items()}
    test = splits.pop("test", None)
    if data.test is True:
        if test is None:
            raise InputError(f"There is no test folder in {data.root}. Add one, or remove this key.", "data.test")
        splits["test"] = test
        if "val" not in splits and data.val is None:
            train = splits["train"]
            held_out = subset(train.indices, -(-len(train) // _HELD_OUT), seed, "held out")
            splits["train"] = replace(train, indices=np.setdiff1d(train.indices, held_out))
            splits["val"] = replace(train, indices=held_out)
    elif test is not None:
        splits.setdefault("val", test)
    return splits


def _sources(data: Data, seed: int) -> dict[str, Source]:
    if data.name == "synthetic":
        arguments = validate_part(SyntheticArguments, data.args, "data.args")
        samples = arguments.samples or data.limit or 1024
        shape = (arguments.channels, *(data.size or (32, 32)))
        counts = {"train": samples, "val": -(-samples // 4), "test": -(-samples // 4)}
        return {name: Synthetic(count, arguments.classes, shape, seed, name) for name, count in counts.items()}
    if data.name == "image_folder":
        from hpcpar.data.image_folder import open_image_folder  # Pillow is slow to import

        return dict(open_image_folder(data.root or Path(), data.size))
    return dict(open_public(data.name or "", data.root or Path()))


def _statistics(normalize: bool | Normalize | None, source: Source) -> tuple[torch.Tensor, torch.Tensor] | None:
    values = (normalize.mean, normalize.std) if isinstance(normalize, Normalize) else source.statistics
    if normalize is False or values is None:
        return None
    mean, std = (torch.tensor(numbers, dtype=torch.float64).view(-1, 1, 1) for numbers in values)
    return mean, std


def _images(inputs: Any, key: str) -> torch.Tensor:
    if not (isinstance(inputs, torch.Tensor) and inputs.ndim == 4 and inputs.is_floating_point()):
        raise InputError(
            "This needs samples that are floating-point tensors of channels x height x width.", f"data.{key}"
        )
    return inputs


def _resize(batch: torch.Tensor, size: tuple[int, ...]) -> torch.Tensor:
    planes = batch if batch.ndim == 4 else batch[:, None]
    if batch.is_floating_point():
        planes = F.interpolate(planes, size, mode="bilinear", antialias=True)
    else:
        planes = F.interpolate(planes.double(), size, mode="nearest-exact").to(batch.dtype)
    return planes if batch.ndim == 4 else planes[:, 0]
