"""Rectangles of a tensor, and how a grid divides it. Tile bounds depend only on the global size."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import lru_cache

import torch

Span = tuple[int, int]  # from, and up to but not including
Box = tuple[Span, ...]


@lru_cache(maxsize=4096)
def tile_spans(length: int, parts: int) -> tuple[Span, ...]:
    """Consecutive spans that cover `length` and differ in size by at most one."""
    return tuple((part * length // parts, (part + 1) * length // parts) for part in range(parts))


def deal(samples: int, parts: int) -> tuple[Span, ...]:
    """Like `tile_spans`, but the first parts are the larger ones, so that only the last can be empty."""
    size, extra = divmod(samples, parts)
    return tuple(itertools.pairwise(part * size + min(part, extra) for part in range(parts + 1)))


def widen(span: Span, margin: int, length: int) -> Span:
    return max(span[0] - margin, 0), min(span[1] + margin, length)


def grid_position(tile: int, grid: Sequence[int]) -> tuple[int, ...]:
    """Tiles are numbered row by row."""
    position = []
    for parts in reversed(grid):
        tile, index = divmod(tile, parts)
        position.append(index)
    return tuple(reversed(position))


def tile_box(extent: Sequence[int], grid: Sequence[int], tile: int) -> Box:
    position = grid_position(tile, grid)
    return tuple(tile_spans(length, parts)[index] for length, parts, index in zip(extent, grid, position, strict=True))


def fits(extent: Sequence[int], grid: Sequence[int]) -> bool:
    """Whether every tile would hold something."""
    return len(extent) == len(grid) and all(length >= parts for length, parts in zip(extent, grid, strict=True))


def overlap(first: Box, second: Box) -> Box | None:
    common = tuple((max(a[0], b[0]), min(a[1], b[1])) for a, b in zip(first, second, strict=True))
    return common if all(start < stop for start, stop in common) else None


def relative(box: Box, to: Box) -> Box:
    return tuple((start - origin, stop - origin) for (start, stop), (origin, _) in zip(box, to, strict=True))


def cut(tensor: torch.Tensor, dims: Sequence[int], box: Box) -> torch.Tensor:
    """A view of `box`, whose spans lie along `dims`."""
    for dim, (start, stop) in zip(dims, box, strict=True):
        if stop - start != tensor.shape[dim]:
            tensor = tensor.narrow(dim, start, stop - start)
    return tensor


def resized(shape: Sequence[int], dims: Sequence[int], extent: Sequence[int]) -> tuple[int, ...]:
    """`shape` with other lengths along `dims`."""
    lengths = list(shape)
    for dim, length in zip(dims, extent, strict=True):
        lengths[dim] = length
    return tuple(lengths)


def extent_of(box: Box) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in box)


def memory_format(tensor: torch.Tensor) -> torch.memory_format:
    """The order of a tensor, or of a view into one, so that a copy can keep it."""
    if tensor.ndim in (4, 5) and tensor.stride(1) == 1 and tensor.shape[1] > 1 and not tensor.is_contiguous():
        return torch.channels_last if tensor.ndim == 4 else torch.channels_last_3d
    return torch.contiguous_format
