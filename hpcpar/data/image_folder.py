"""A folder with a folder of images for each class, perhaps below `train`, `val` and `test`.

An image is decoded once. If the split fits in memory, later epochs take whole batches from one array.
"""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from PIL import Image
from torch.nn import functional as F

from hpcpar.config.errors import InputError
from hpcpar.data.order import Indices
from hpcpar.data.source import LabelledSource

_SPLIT_FOLDERS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
_SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
_CACHE_BYTES = 2**30  # for each split, in each process that reads it
_WHITE = 65535  # in 16 bits
_WIDENING = _WHITE // 255


class ImageFolder(LabelledSource):
    statistics = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]  # ImageNet's, which pretrained models expect

    def __init__(self, folder: Path, classes: list[str], size: tuple[int, ...] | None) -> None:
        found = [(file, label) for label, name in enumerate(classes) for file in _images_in(folder / name)]
        if not found:
            raise InputError(f"There are no images in {folder}. It must hold a folder for each class.", "data.root")
        super().__init__([label for _, label in found], len(classes))
        self._files = [file for file, _ in found]
        self._resize = size is not None
        self._shape = (3, *(size or _decode(self._files[0]).shape[1:]))
        self._empty_cache(np.dtype(np.uint8))

    def images(self, indices: Indices) -> torch.Tensor:
        decoded = {index: self._pixels(index) for index in indices[~self._cached[indices]].tolist()}
        if self._cache is not None and any(pixels.itemsize > self._cache.itemsize for pixels in decoded.values()):
            self._empty_cache(np.dtype(np.uint16))
            return self.images(indices)
        if self._cache is None:
            return torch.from_numpy(np.stack([_scaled(decoded[index]) for index in indices.tolist()]))
        for index, pixels in decoded.items():
            self._cache[index] = pixels if pixels.dtype == self._cache.dtype else pixels.astype(np.uint16) * _WIDENING
            self._cached[index] = True
        return torch.from_numpy(_scaled(self._cache[indices]))

    def _empty_cache(self, depth: np.dtype[Any]) -> None:
        """It has 8 bits until a 16-bit image turns up."""
        fits = depth.itemsize * len(self) * math.prod(self._shape) <= _CACHE_BYTES
        self._cache = np.empty((len(self), *self._shape), depth) if fits else None
        self._cached = np.zeros(len(self), bool)

    def _pixels(self, index: int) -> npt.NDArray[Any]:
        pixels = _decode(self._files[index])
        if pixels.shape == self._shape:
            return pixels
        if not self._resize:
            raise InputError(
                f"{self._files[index]} is {pixels.shape[1]}x{pixels.shape[2]} pixels, but {self._files[0]} is "
                f"{self._shape[1]}x{self._shape[2]}. Set data.size.",
                "data.root",
            )
        image = torch.from_numpy(pixels.astype(np.float32))[None]
        image = F.interpolate(image, self._shape[1:], mode="bilinear", antialias=True)
        return image[0].round().numpy().astype(pixels.dtype)


def _scaled(pixels: npt.NDArray[Any]) -> npt.NDArray[np.float32]:
    """From 0 to 1. A true division gives an 8-bit pixel the same value whether or not it was widened."""
    return np.divide(pixels, np.float32(np.iinfo(pixels.dtype).max), dtype=np.float32)


def open_image_folder(root: Path, size: tuple[int, ...] | None) -> dict[str, ImageFolder]:
    if size and len(size) != 2:
        raise InputError("Images have a height and a width.", "data.size")
    inside = _folders_in(root)
    folders = {_SPLIT_FOLDERS[name.lower()]: root / name for name in inside if name.lower() in _SPLIT_FOLDERS}
    if "train" not in folders:
        folders = {"train": root}
    # From all splits, so that a class that one of them lacks does not shift its labels.
    classes = sorted({name for folder in folders.values() for name in _folders_in(folder)})
    return {split: ImageFolder(folder, classes, size) for split, folder in folders.items()}


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _folders_in(folder: Path) -> list[str]:
    return sorted(entry.name for entry in os.scandir(folder) if entry.is_dir() and not _is_clutter(entry.name))


def _images_in(folder: Path) -> list[Path]:
    images = []
    for parent, children, names in os.walk(folder, followlinks=True):
        children[:] = [name for name in children if not _is_clutter(name)]
        images += [
            Path(parent, name) for name in names if Path(name).suffix.lower() in _SUFFIXES and not _is_clutter(name)
        ]
    return sorted(images)


def _decode(file: Path) -> npt.NDArray[Any]:
    """RGB x height x width, in 8 bits or in 16."""
    Image.MAX_IMAGE_PIXELS = None  # very large images are what hpcpar is for
    try:
        with Image.open(file) as image:
            if not image.mode.startswith(("I", "F")):
                return np.asarray(image.convert("RGB")).transpose(2, 0, 1)
            grey = np.asarray(image)
    except (OSError, ValueError, SyntaxError) as error:
        raise InputError(f"Cannot read the image {file}: {error}. Mend it or remove it.", "data.root") from None
    if grey.dtype.kind == "f" or grey.min() < 0 or grey.max() > _WHITE:
        raise InputError(f"{file} is not an 8-bit or 16-bit image. Read it with a dataset of your own.", "data.root")
    return grey.astype(np.uint16)[None].repeat(3, axis=0)
