"""A tiled tensor whose positions have been flattened, as in `x.view(n, -1)` or `x.flatten(2)`.

Models flatten for two reasons. A classifier needs the whole map, so there it is gathered. A channel gate or a Dice loss
only multiplies and sums, which the tiles can do as they are.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from hpcpar.parallel.spatial.halo import gather
from hpcpar.parallel.spatial.rules.arguments import every_form, meta_result
from hpcpar.parallel.spatial.rules.pointwise import is_in_place, pointwise
from hpcpar.parallel.spatial.tensor import (
    QUESTIONS,
    RULES,
    Deferred,
    Operation,
    TiledTensor,
    UntileableError,
    refuse_custom_function,
)

_REDUCTIONS = every_form("sum", "mean", "var", "std", "amax", "amin")
_RESHAPES = (torch.Tensor.view, torch.Tensor.reshape, torch.reshape, torch.Tensor.view_as, torch.Tensor.reshape_as)


class Flattened(Deferred):
    source: TiledTensor
    _whole: torch.Tensor | None

    def __new__(cls, source: TiledTensor, shape: Sequence[int]) -> Flattened:
        self = torch.Tensor._make_wrapper_subclass(
            cls, tuple(shape), dtype=source.dtype, device=source.device, requires_grad=source.requires_grad
        )
        self.source, self._whole = source, None
        return self

    @staticmethod
    def fits(source: TiledTensor, shape: Sequence[int]) -> bool:
        """Whether all positions lie in the last dimension of this shape."""
        trailing = source.dims == tuple(range(-len(source.dims), 0))
        return trailing and len(shape) > 0 and shape[-1] % math.prod(source.extent) == 0

    def whole(self) -> torch.Tensor:
        refuse_custom_function(self)
        if self._whole is None:
            if self.ndim > 2 and math.prod(self.source.extent) > self.source.tiling.group.size:
                raise UntileableError(f"Using positions as a sequence, of the shape {tuple(self.shape)},")
            with torch.enable_grad():
                self._whole = gather(self.source).reshape(self.shape)
            self.source.copied_to(self._whole)
        return self._whole

    @classmethod
    def __torch_function__(cls, func: Operation, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in QUESTIONS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if (result := _on_tiles(func, args, kwargs)) is not None:
            return result
        args, kwargs = tree_map_only(Flattened, Flattened.whole, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Operation, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise UntileableError(str(func))


def _on_tiles(operation: Operation, args: Any, kwargs: dict[str, Any]) -> Any:
    """The result, if it can be had without gathering."""
    operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor) and leaf.ndim]
    flat = next(each for each in operands if isinstance(each, Flattened))
    for each in operands:
        if isinstance(each, Flattened):
            refuse_custom_function(each)
    if flat._whole is not None or not Flattened.fits(flat.source, flat.shape):
        return None
    if operation in _RESHAPES and args[0] is flat:
        return flat.source.reshape(meta_result(operation, *args, **kwargs).shape)
    if not all(isinstance(each, Flattened) and _alike(each, flat) for each in operands):
        return None

    def unfolded(each: Flattened) -> torch.Tensor:
        return each.source.reshape(*each.shape[:-1], -1, *each.source.extent)

    if RULES.get(operation) is pointwise and not is_in_place(operation, kwargs):
        args, kwargs = tree_map_only(Flattened, unfolded, (args, kwargs))
        return Flattened(operation(*args, **kwargs), flat.shape)
    if operation in _REDUCTIONS and len(args) <= 2 and not kwargs.keys() - {"dim", "keepdim"}:
        dim = args[1] if len(args) > 1 else kwargs.get("dim")
        if dim is None or (type(dim) is int and dim in (-1, flat.ndim - 1)):
            image = unfolded(flat)
            reduced = operation(image, tuple(range(0 if dim is None else flat.ndim - 1, image.ndim)))
            return reduced.reshape(meta_result(operation, *args, **kwargs).shape)
    return None


def _alike(one: Flattened, other: Flattened) -> bool:
    same_tiles = (one.source.dims, one.source.extent) == (other.source.dims, other.source.extent)
    return one._whole is None and one.shape == other.shape and same_tiles
