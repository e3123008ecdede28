"""MNIST, Fashion-MNIST, CIFAR-10 and CIFAR-100, each held in memory as one array of bytes."""

from __future__ import annotations

import gzip
import pickle
import tarfile
import zlib
from pathlib import Path
from typing import IO, Any

import numpy as np
import numpy.typing as npt
import torch

from hpcpar.config.datasets import PUBLIC
from hpcpar.config.errors import InputError
from hpcpar.data.order import Indices
from hpcpar.data.source import LabelledSource

Bytes = npt.NDArray[np.uint8]

_STATISTICS = {
    "mnist": ([0.1307], [0.3081]),
    "fashion_mnist": ([0.2860], [0.3530]),
    "cifar10": ([0.4914, 0.4822, 0.4465], [0.2470, 0.2435, 0.2616]),
    "cifar100": ([0.5071, 0.4865, 0.4409], [0.2673, 0.2564, 0.2762]),
}
_CIFAR = {
    "cifar10": ({"train": [f"data_batch_{n}" for n in range(1, 6)], "test": ["test_batch"]}, b"labels", 10),
    "cifar100": ({"train": ["train"], "test": ["test"]}, b"fine_labels", 100),
}


class InMemory(LabelledSource):
    def __init__(self, name: str, pixels: Bytes, labels: npt.ArrayLike, classes: int) -> None:
        super().__init__(labels, classes)
        if len(pixels) != len(self):
            raise ValueError(f"there are {len(pixels)} images, but {len(self)} labels")
        self._pixels = pixels
        self.statistics = _STATISTICS[name]

    def images(self, indices: Indices) -> torch.Tensor:
        return torch.from_numpy(self._pixels[indices]).float().div_(255)


def open_public(name: str, root: Path) -> dict[str, InMemory]:
    """The `train` and `test` splits. Nothing is downloaded here: this runs on the nodes."""
    files = []
    for file in PUBLIC[name].files:
        if (found := PUBLIC[name].find(root, file)) is None:
            raise InputError(f"{file} is not in {root}. The nodes must be able to read this folder.", "data.root")
        files.append(found)
    try:
        if name in _CIFAR:
            return _read_cifar(name, files[0])
        return {
            split: InMemory(name, _read_idx(images)[:, None], _read_idx(labels), classes=10)
            for split, (images, labels) in (("train", files[:2]), ("test", files[2:]))
        }
    except (OSError, EOFError, ValueError, KeyError, zlib.error, tarfile.TarError, pickle.UnpicklingError) as error:
        message = f"Cannot read {name} in {files[0].parent}: {error}. Remove the damaged files, and submit again."
        raise InputError(message, "data.root") from None


def _read_idx(path: Path) -> Bytes:
    content = path.read_bytes()
    if content.startswith(b"\x1f\x8b"):
        content = gzip.decompress(content)
    if not content.startswith(b"\0\0\x08"):
        raise ValueError(f"{path.name} is not an IDX file")
    shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape)).reshape(shape)


def _read_cifar(name: str, path: Path) -> dict[str, InMemory]:
    splits, label_key, classes = _CIFAR[name]
    wanted = {file for files in splits.values() for file in files}
    batches = {}
    if path.is_dir():
        for file in wanted:
            with (path / file).open("rb") as stream:
                batches[file] = _unpickle(stream)
    else:
        with tarfile.open(path) as archive:
            for member in archive:
                if (file := Path(member.name).name) in wanted and (content := archive.extractfile(member)):
                    batches[file] = _unpickle(content)
    return {
        split: InMemory(
            name,
            np.concatenate([batches[file][b"data"] for file in files]).reshape(-1, 3, 32, 32),
            np.concatenate([batches[file][label_key] for file in files]),
            classes,
        )
        for split, files in splits.items()
    }


def _unpickle(stream: IO[bytes]) -> Any:
    return _ArrayUnpickler(stream, encoding="bytes").load()


class _ArrayUnpickler(pickle.Unpickler):
    """CIFAR is published as pickles. These may build arrays, and run nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in ("ndarray", "dtype"):
            return getattr(np, name)
        if module.partition(".")[0] == "numpy" and name == "_reconstruct":
            return np.empty(0).__reduce__()[0]  # NumPy has moved it between modules
        if (module, name) == ("_codecs", "encode") or (module.partition(".")[0], name) == ("numpy", "_frombuffer"):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
