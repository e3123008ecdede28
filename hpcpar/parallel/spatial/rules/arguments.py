"""What the rules share in reading an operation's arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional as F

from hpcpar.parallel.spatial.tensor import Operation, TiledTensor, UntileableError


def every_form(*names: str) -> list[Operation]:
    """An operation as a function of torch, a method, and a function of torch.nn.functional; each also in place."""
    forms = (
        getattr(home, name + suffix, None)
        for name in names
        for suffix in ("", "_")
        for home in (torch, torch.Tensor, F)
    )
    return [form for form in forms if callable(form)]


def every_rank(pattern: str) -> list[Operation]:
    """The 2-D and 3-D forms of a function of torch.nn.functional, as in `conv{}d`."""
    return [getattr(F, pattern.format(rank)) for rank in (2, 3)]


def per_axis(value: int | Sequence[int], axes: int) -> tuple[int, ...]:
    values = (value,) if isinstance(value, int) or value is None else tuple(value)
    return values * axes if len(values) == 1 else values


def from_end(dim: int, ndim: int) -> int:
    return dim % ndim - ndim


def require_image(operation: Operation, x: Any, *others: Any) -> TiledTensor:
    """`x` must be tiled as the batch of images or volumes that the operation takes, and no other may be tiled."""
    name = getattr(operation, "__name__", "")
    if not isinstance(x, TiledTensor) or any(isinstance(other, TiledTensor) for other in others):
        raise UntileableError(f"{name} with a tiled weight")
    axes = len(x.dims)
    if x.dims != tuple(range(-axes, 0)) or x.ndim != axes + 2 or f"{5 - axes}d" in name:
        raise UntileableError(f"{name} of a tensor that is tiled along its dimensions {x.dims}")
    return x
