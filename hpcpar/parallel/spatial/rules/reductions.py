"""Sums and means, and the adaptive pools that are made of them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from hpcpar.parallel.spatial.halo import gather, sum_over_tiles
from hpcpar.parallel.spatial.rules.arguments import every_rank, from_end, per_axis, require_image
from hpcpar.parallel.spatial.tensor import Operation, TiledTensor, UntileableError, rule

Dims = int | Sequence[int] | None


@rule(torch.sum, torch.Tensor.sum)
def _sum(operation: Operation, input: TiledTensor, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Any:
    dims = _reduced(dim, input.ndim)
    if not set(input.dims) <= set(dims):
        raise UntileableError("A sum or mean over only some of the tiled dimensions")
    # A tile's part of a sum may overflow fp16 where the mean would not.
    wide = torch.promote_types(input.dtype, torch.float32) if input.is_floating_point() else None
    total = sum_over_tiles(input.local.sum(dims, keepdim, dtype=dtype or wide), input.tiling.group)
    return total.to(dtype or input.dtype) if wide else total


@rule(torch.mean, torch.Tensor.mean)
def _mean(operation: Operation, input: TiledTensor, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Any:
    count = math.prod(input.shape[reduced] for reduced in _reduced(dim, input.ndim))
    wide = torch.promote_types(dtype or input.dtype, torch.float32)
    return (input.sum(_reduced(dim, input.ndim), keepdim, dtype=wide) / count).to(dtype or input.dtype)


@rule(*every_rank("adaptive_avg_pool{}d"))
def _adaptive_average_pool(operation: Operation, input: TiledTensor, output_size: Any) -> Any:
    if set(per_axis(output_size, len(require_image(operation, input).dims))) == {1}:
        return input.mean(input.dims, keepdim=True)
    return operation(gather(input), output_size)


def _reduced(dim: Dims, ndim: int) -> tuple[int, ...]:
    dims = [dim] if isinstance(dim, int) else dim or range(ndim)
    return tuple(from_end(each, ndim) for each in dims)
