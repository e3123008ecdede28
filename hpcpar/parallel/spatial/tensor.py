"""A tensor that reports the global shape, holds one tile, and has a rule for each operation that it allows.

An operation without a rule raises: run tile by tile, it might be silently wrong.

Gradients are *partial*: wherever several tiles hold the same value (a weight, a halo, a gathered map), the true
gradient is the sum of theirs. So halos send their gradients home, weights' gradients are summed over the tiles, and a
loss that every tile computes counts 1/tiles on each.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from hpcpar.config.errors import InputError
from hpcpar.parallel.regions import Box, cut, fits, resized, tile_box
from hpcpar.runtime.group import Group

Operation = Callable[..., Any]
RULES: dict[Operation, Operation] = {}  # a rule is called with the operation, and then with its arguments


def rule(*operations: Operation) -> Callable[[Operation], Operation]:
    def register(function: Operation) -> Operation:
        RULES.update(dict.fromkeys(operations, function))
        return function

    return register


class UntileableError(Exception):
    """Its message names an operation. `explaining` adds the layer and the way out."""


@contextmanager
def explaining(model: nn.Module) -> Iterator[None]:
    try:
        yield
    except UntileableError as error:
        names = {id(module): name for name, module in model.named_modules() if name}
        layer, trace = "the model's own forward", error.__traceback__
        while trace:
            if id(module := trace.tb_frame.f_locals.get("self")) in names:
                layer = f"layer {names[id(module)]} ({type(module).__name__})"
            trace = trace.tb_next
        raise InputError(
            f"{error} cannot run on tiles, in {layer}. Begin an untiled stage at or before that layer, with "
            "parallel.pipeline.split and parallel.spatial.stages.",
            "parallel.spatial",
        ) from None


@dataclass(frozen=True)
class Tiling:
    """One rank's place in a grid of tiles."""

    group: Group
    grid: tuple[int, ...]
    generator: torch.Generator | None = field(default=None)  # differs between tiles; torch's own must not

    def box(self, extent: Sequence[int]) -> Box:
        return tile_box(extent, self.grid, self.group.index)

    def scatter(self, whole: torch.Tensor, dims: Sequence[int]) -> torch.Tensor:
        """Keep this rank's tile of a tensor that every rank has, unless it is too small to divide."""
        extent = [whole.shape[dim] for dim in dims]
        return self.wrap(cut(whole, dims, self.box(extent)), dims, extent) if fits(extent, self.grid) else whole

    def wrap(self, local: torch.Tensor, dims: Sequence[int], extent: Sequence[int]) -> TiledTensor:
        return TiledTensor(local, self, tuple(dim % local.ndim - local.ndim for dim in dims), tuple(extent))

    def unwrap(self, tensor: torch.Tensor) -> tuple[torch.Tensor, tuple[int, ...]]:
        """What this rank holds of a tensor, and the dimensions along which that is only a tile."""
        return (tensor.local, tensor.dims) if isinstance(tensor, TiledTensor) else (tensor, ())


class TiledTensor(torch.Tensor):
    tiling: Tiling
    dims: tuple[int, ...]  # for each axis of the grid, counted from the end as broadcasting counts
    extent: tuple[int, ...]  # the global lengths along them
    _local: torch.Tensor

    def __new__(
        cls, local: torch.Tensor, tiling: Tiling, dims: tuple[int, ...], extent: tuple[int, ...]
    ) -> TiledTensor:
        self = torch.Tensor._make_wrapper_subclass(
            cls,
            resized(local.shape, dims, extent),
            dtype=local.dtype,
            device=local.device,
            requires_grad=local.requires_grad,
        )
        self._local, self.tiling, self.dims, self.extent = local, tiling, dims, extent
        return self

    @property
    def local(self) -> torch.Tensor:
        """This rank's tile. Autograd follows it, not the wrapper."""
        # So a custom Function, which sees only the wrapper, would be cut out of the backward pass. Its forward runs
        # with forward-mode gradients off, and it leaves a `grad_fn` on what it returns.
        with torch._C.DisableTorchFunctionSubclass():
            if self.grad_fn is not None or not torch._C._is_fwd_grad_enabled():
                raise UntileableError("A custom torch.autograd.Function")
        return self._local

    def like(self, local: torch.Tensor, extent: Sequence[int] | None = None) -> TiledTensor:
        """Another tensor that is tiled along the same dimensions."""
        return TiledTensor(local, self.tiling, self.dims, self.extent if extent is None else tuple(extent))

    @classmethod
    def __torch_function__(cls, func: Operation, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _QUESTIONS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        if func not in RULES:
            raise UntileableError(torch.overrides.resolve_name(func) or getattr(func, "__name__", str(func)))
        return RULES[func](func, *args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Operation, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise UntileableError(str(func))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"TiledTensor(shape={tuple(self.shape)}, tile={self.tiling.box(self.extent)})"


# What the wrapper can answer by itself, for the whole tensor.
_QUESTIONS = {
    *(getattr(torch.Tensor, name) for name in ("size", "dim", "numel", "is_floating_point", "is_complex", "__len__")),
    *(
        getattr(torch.Tensor, name).__get__
        for name in ("shape", "ndim", "dtype", "device", "layout", "is_cuda", "is_cpu", "is_meta", "is_sparse")
    ),
    *(getattr(torch.Tensor, name).__get__ for name in ("is_nested", "is_quantized", "requires_grad")),
    torch.numel,
    torch.is_floating_point,
    torch.is_complex,
}
