"""Operations that move elements without changing them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from hpcpar.parallel.spatial.halo import gather
from hpcpar.parallel.spatial.rules.arguments import from_end
from hpcpar.parallel.spatial.rules.pointwise import tile_of
from hpcpar.parallel.spatial.tensor import Operation, TiledTensor, UntileableError, rule


@rule(torch.cat, torch.concat)
def _concatenate(operation: Operation, tensors: Sequence[torch.Tensor], dim: int = 0) -> Any:
    first = next(tensor for tensor in tensors if isinstance(tensor, TiledTensor))
    if from_end(dim, first.ndim) in first.dims:
        raise UntileableError("Concatenation along a tiled dimension")
    for tensor in tensors:
        if [tensor.shape[d] for d in first.dims] != list(first.extent):
            raise RuntimeError(f"Cannot concatenate the shapes {tuple(first.shape)} and {tuple(tensor.shape)}.")
    return first.like(operation([tile_of(tensor, first) for tensor in tensors], dim))


@rule(torch.flatten, torch.Tensor.flatten, torch.reshape, torch.Tensor.reshape, torch.Tensor.view)
def _reshape(operation: Operation, input: TiledTensor, *args: Any, **kwargs: Any) -> Any:
    """Flattening each sample is where a classifier begins, so the tiles are gathered there."""
    shape = operation(torch.empty(input.shape, dtype=input.dtype, device="meta"), *args, **kwargs).shape
    if len(shape) > 2:
        raise UntileableError(f"{operation.__name__} from {tuple(input.shape)} to {tuple(shape)}")
    return gather(input).reshape(shape)
