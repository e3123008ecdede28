"""Which samples are used, and in what order: pure functions of the seed, so every rank and every layout agrees."""

from __future__ import annotations

import hashlib

import numpy as np
import numpy.typing as npt

Indices = npt.NDArray[np.int64]


def derive_seed(*parts: object) -> int:
    """A seed for one purpose, unrelated to that for any other."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little") >> 1


def permutation(count: int, *seed: object) -> Indices:
    # RandomState is frozen: NumPy promises the same numbers in every release, which it does not for Generator.
    return np.random.RandomState(derive_seed(*seed) % 2**32).permutation(count)


def subset(indices: Indices, limit: int | None, *seed: object) -> Indices:
    """A random subset, kept in order."""
    if limit is None or limit >= len(indices):
        return indices
    return indices[np.sort(permutation(len(indices), "subset", *seed)[:limit])]


def epoch_order(count: int, seed: int, epoch: int, shuffle: bool) -> Indices:
    return permutation(count, "order", seed, epoch) if shuffle else np.arange(count)
