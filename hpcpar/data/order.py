"""Which samples are used, and in what order: pure functions of the seed, so every rank and every layout agrees."""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np
import numpy.typing as npt

Indices = npt.NDArray[np.int64]

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def derive_seed(*parts: object) -> int:
    """A seed for one purpose, unrelated to that for any other."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little") >> 1


def permutation(count: int, *seed: object) -> Indices:
    # RandomState is frozen: NumPy promises the same numbers in every release, which it does not for Generator.
    return np.random.RandomState(derive_seed(*seed) % 2**32).permutation(count)


def draws(keys: Indices, count: int, *seed: object) -> npt.NDArray[np.float64]:
    """For each key, `count` uniform numbers in [0, 1) that do not depend on the other keys."""
    streams = _scramble(keys.astype(np.uint64) * _GOLDEN + np.uint64(derive_seed(*seed)))
    bits = _scramble(streams[:, None] + np.arange(1, count + 1, dtype=np.uint64) * _GOLDEN)
    return (bits >> np.uint64(11)) * 2.0**-53


def _scramble(bits: npt.NDArray[Any]) -> npt.NDArray[Any]:
    """The output function of SplitMix64 (Steele et al., OOPSLA 2014)."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def subset(indices: Indices, limit: int | None, *seed: object) -> Indices:
    """A random subset, kept in order."""
    if limit is None or limit >= len(indices):
        return indices
    return indices[np.sort(permutation(len(indices), "subset", *seed)[:limit])]


def epoch_order(count: int, seed: int, epoch: int, shuffle: bool) -> Indices:
    return permutation(count, "order", seed, epoch) if shuffle else np.arange(count)
