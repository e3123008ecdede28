"""A tensor that reports the global shape, holds one tile, and has a rule for each operation that it allows.

An operation without a rule raises: run tile by tile, it might be silently wrong.

Gradients are *partial*: wherever several tiles hold the same value (a weight, a halo, a gathered map), the true
gradient is the sum of theirs. So halos send their gradients home, weights' gradients are summed over the tiles, and a
loss that every tile computes counts 1/tiles on each.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from hpcpar.config.errors import InputError
from hpcpar.parallel.regions import Box, Span, cut, grid_position, relative, resized, tile_box, widen
from hpcpar.parallel.unchanged import Unchanged
from hpcpar.runtime.group import Group

Operation = Callable[..., Any]
RULES: dict[Operation, Operation] = {}  # a rule is called with the operation, and then with its arguments
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}  # which torch's native functions also accept


def rule(*operations: Operation) -> Callable[[Operation], Operation]:
    def register(function: Operation) -> Operation:
        RULES.update(dict.fromkeys(operations, function))
        return function

    return register


class UntileableError(Exception):
    """Its message names an operation. `explaining` adds the layer and the way out."""


@contextmanager
def explaining(model: nn.Module, outside: str = "the model's own forward") -> Iterator[None]:
    try:
        yield
    except UntileableError as error:
        names = {id(module): name for name, module in model.named_modules() if name}
        layer, trace = outside, error.__traceback__
        while trace:
            if id(module := trace.tb_frame.f_locals.get("self")) in names:
                layer = f"layer {names[id(module)]} ({type(module).__name__})"
            trace = trace.tb_next
        raise InputError(
            f"{error} cannot run on tiles, in {layer}. Begin an untiled stage at or before that layer, with "
            "parallel.pipeline.split and parallel.spatial.stages; or give it a rule with hpcpar.tiling.register.",
            "parallel.spatial",
        ) from None


@dataclass(frozen=True)
class Tiling:
    """One rank's place in a grid of tiles."""

    group: Group
    grid: tuple[int, ...]
    fuse: int = 1  # layers that one exchange of halos should serve
    overlaps: bool = True  # not where weights' gradients are a pass of their own, which would repeat an overlap's work

    def box(self, extent: Sequence[int], margins: Sequence[int] = ()) -> Box:
        own = tile_box(extent, self.grid, self.group.index)
        return tuple(map(widen, own, margins, extent)) if any(margins) else own

    def mine(self, spans: Sequence[Sequence[Span]]) -> Box:
        """From a span for each row of tiles and for each column, this tile's."""
        return tuple(axis[at] for axis, at in zip(spans, grid_position(self.group.index, self.grid), strict=True))

    def wrap(self, local: torch.Tensor, dims: Sequence[int], extent: Sequence[int]) -> TiledTensor:
        return TiledTensor(local, self, tuple(dim % local.ndim - local.ndim for dim in dims), tuple(extent))

    def unwrap(self, tensor: torch.Tensor) -> tuple[torch.Tensor, tuple[int, ...]]:
        """What this rank holds of a tensor, and the dimensions along which that is only a tile."""
        if isinstance(tensor, Deferred):
            return tensor.whole(), ()
        return (tensor.local, tensor.dims) if isinstance(tensor, TiledTensor) else (tensor, ())


def refuse_custom_function(wrapper: torch.Tensor) -> None:
    """A custom Function sees only a wrapper, and would be cut out of the backward pass.

    Its forward runs with forward-mode gradients off, and it leaves a `grad_fn` on what it returns.
    """
    with torch._C.DisableTorchFunctionSubclass():
        if wrapper.grad_fn is not None or not torch._C._is_fwd_grad_enabled():
            raise UntileableError("A custom torch.autograd.Function")


class Deferred(torch.Tensor):
    """A tensor that will be whole on every tile, but is gathered only if it has to be."""

    def whole(self) -> torch.Tensor:
        raise NotImplementedError


class TiledTensor(torch.Tensor):
    tiling: Tiling
    dims: tuple[int, ...]  # for each axis of the grid, counted from the end as broadcasting counts
    extent: tuple[int, ...]  # the global lengths along them
    margins: tuple[int, ...]  # how far beyond its tile this rank also holds values, left over from a fused exchange
    _held: torch.Tensor
    _copies: list[Unchanged]  # shared by all views of one tensor

    def __new__(
        cls,
        held: torch.Tensor,
        tiling: Tiling,
        dims: tuple[int, ...],
        extent: tuple[int, ...],
        margins: tuple[int, ...] = (),
    ) -> TiledTensor:
        shape = resized(held.shape, dims, extent)
        self = torch.Tensor._make_wrapper_subclass(
            cls, shape, dtype=held.dtype, device=held.device, requires_grad=held.requires_grad
        )
        self._held, self.tiling, self.dims, self.extent = held, tiling, dims, extent
        self.margins, self._copies = margins or (0,) * len(dims), []
        return self

    @property
    def held(self) -> torch.Tensor:
        """This rank's tile with its margins. Autograd follows it, not the wrapper."""
        refuse_custom_function(self)
        if self._copies and not all(unchanged() for unchanged in self._copies):
            raise UntileableError("An in-place change that must show through a slice or a flattened view")
        return self._held

    @property
    def local(self) -> torch.Tensor:
        """This rank's tile. The margins are given up, since a change to the tile would leave them stale."""
        return self.shrink((0,) * len(self.dims))

    def within(self, margins: tuple[int, ...]) -> torch.Tensor:
        """A view of the tile with narrower margins."""
        if margins == self.margins:
            return self.held
        wanted, held = (self.tiling.box(self.extent, each) for each in (margins, self.margins))
        return cut(self.held, self.dims, relative(wanted, held))

    def shrink(self, margins: tuple[int, ...]) -> torch.Tensor:
        if margins != self.margins:
            with torch.enable_grad():  # a look at the tensor under no_grad must not cut it out of the graph
                self._held, self.margins = self.within(margins), margins
        return self.held

    def like(self, local: torch.Tensor, extent: Sequence[int] = (), margins: tuple[int, ...] = ()) -> TiledTensor:
        """Another tensor that is tiled along the same dimensions."""
        return TiledTensor(local, self.tiling, self.dims, tuple(extent) or self.extent, margins)

    def moved(self, local: torch.Tensor, dims: Sequence[int]) -> TiledTensor:
        """Another tensor, perhaps a view of this one, that has the tiled dimensions in other places."""
        result = self.tiling.wrap(local, dims, self.extent)
        if local.untyped_storage()._cdata == self._held.untyped_storage()._cdata:
            result._copies = self._copies
        return result

    def copied_to(self, copy: torch.Tensor) -> None:
        """In plain PyTorch `copy` would be a view of this tensor. Once one is changed, the other may not be used."""
        if isinstance(copy, TiledTensor):
            self._copies.append(Unchanged(copy.local))
            copy._copies.append(Unchanged(self.local))
        else:  # a plain tensor cannot refuse to be used, so this one must not change at all
            self._copies.extend([Unchanged(copy), Unchanged(self.local)])

    @classmethod
    def __torch_function__(cls, func: Operation, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in QUESTIONS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        if func == torch.Tensor.requires_grad.__get__:  # type: ignore[attr-defined]
            return args[0]._held.requires_grad
        if any(issubclass(kind, Deferred) for kind in types):
            return NotImplemented
        if func not in RULES:
            raise UntileableError(torch.overrides.resolve_name(func) or getattr(func, "__name__", str(func)))
        if kwargs and kwargs.get("out") is not None:
            raise UntileableError(f"{func.__name__} with out=")
        aliases = {} if inspect.isfunction(func) else _NUMPY_NAMES
        kwargs = {aliases.get(key, key): value for key, value in (kwargs or {}).items() if key != "out"}
        return RULES[func](func, *args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Operation, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise UntileableError(str(func))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"TiledTensor(shape={tuple(self.shape)}, tile={self.tiling.box(self.extent)})"


# What the wrapper can answer by itself, for the whole tensor.
QUESTIONS = {
    *(getattr(torch.Tensor, name) for name in ("size", "dim", "numel", "is_floating_point", "is_complex", "__len__")),
    *(
        getattr(torch.Tensor, name).__get__
        for name in ("shape", "ndim", "dtype", "device", "layout", "is_cuda", "is_cpu", "is_meta", "is_sparse")
    ),
    *(getattr(torch.Tensor, name).__get__ for name in ("is_nested", "is_quantized")),
    torch.Tensor.__hash__,
    torch.numel,
    torch.is_floating_point,
    torch.is_complex,
}
