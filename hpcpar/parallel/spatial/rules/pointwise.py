"""Operations on each element by itself, with broadcasting."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional as F

from hpcpar.parallel.regions import cut, resized
from hpcpar.parallel.spatial.halo import gather
from hpcpar.parallel.spatial.rules.arguments import every_form, meta_result
from hpcpar.parallel.spatial.tensor import Operation, TiledTensor, UntileableError, rule

_ACTIVATIONS = """celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu relu6 selu
    sigmoid silu softplus softshrink softsign tanh tanhshrink threshold"""
_ARITHMETIC = """abs add addcdiv addcmul atan atan2 ceil clamp clamp_max clamp_min clip cos div divide erf exp expm1
    floor hypot lerp log log10 log1p log2 masked_fill maximum minimum mul multiply nan_to_num neg pow reciprocal round
    rsqrt rsub sign sin sqrt square sub subtract true_divide"""
_LOGIC = """eq ge gt isfinite isinf isnan le logical_and logical_not logical_or lt ne"""
_OPERATORS = """abs add and eq ge gt iadd idiv imul invert ipow isub itruediv le lt mul ne neg or pow radd rdiv rmul
    rpow rsub rtruediv sub truediv"""
_COPIES = """bfloat16 bool clone contiguous copy_ double fill_ float half int long zero_"""


@rule(
    *every_form(*_ACTIVATIONS.split(), *_ARITHMETIC.split(), *_LOGIC.split()),
    *(getattr(torch.Tensor, f"__{name}__") for name in _OPERATORS.split()),
    *(getattr(torch.Tensor, name) for name in _COPIES.split()),
    torch.clone,
    torch.empty_like,
    torch.full_like,
    torch.ones_like,
    torch.zeros_like,
)
def pointwise(operation: Operation, *args: Any, **kwargs: Any) -> Any:
    """The rule for an operation whose result at a position depends only on its operands there."""
    name = getattr(operation, "__name__", "")
    tiled = [value for value in (*args, *kwargs.values()) if isinstance(value, TiledTensor)]
    first = tiled[0]
    if any((other.dims, other.extent) != (first.dims, first.extent) for other in tiled):
        torch.broadcast_shapes(*(other.shape for other in tiled))
        raise UntileableError(f"{name} of tensors that are tiled differently")
    if is_in_place(operation, kwargs) and not isinstance(args[0], TiledTensor):
        # The target is whole on every tile, and must stay the same on all.
        return operation(*map(gather, args), **{key: gather(value) for key, value in kwargs.items()})
    margins = common_margins(tiled)
    first.shrink(margins)
    result = operation(
        *(tile_of(arg, first) for arg in args), **{key: tile_of(value, first) for key, value in kwargs.items()}
    )
    if result is NotImplemented:
        return result
    return first if result is first.held else first.like(result, margins=margins)


@rule(torch.detach, torch.Tensor.detach, torch.Tensor.data.__get__)  # type: ignore[attr-defined]
def _detach(operation: Operation, input: TiledTensor) -> Any:
    return input.moved(input.local.detach(), input.dims)


@rule(torch.where, torch.Tensor.where)
def _where(operation: Operation, *args: Any, **kwargs: Any) -> Any:
    if len(args) + len(kwargs) < 3:
        raise UntileableError("where(condition), which lists positions,")
    return pointwise(operation, *args, **kwargs)


@rule(F.prelu, torch.Tensor.prelu)
def _prelu(operation: Operation, input: TiledTensor, weight: torch.Tensor) -> Any:
    if weight.numel() > 1 and 1 - input.ndim in input.dims:
        raise UntileableError("prelu with a slope for each position")
    return input.like(operation(input.held, weight), margins=input.margins)


@rule(torch.Tensor.to, torch.Tensor.type_as, torch.Tensor.type)
def _convert(operation: Operation, *args: Any, **kwargs: Any) -> Any:
    """A tensor among the arguments is only an example of a type."""
    x = args[0]
    result = operation(*(arg.held if isinstance(arg, TiledTensor) else arg for arg in args), **kwargs)
    if not isinstance(x, TiledTensor) or not isinstance(result, torch.Tensor):
        return result
    return x if result is x.held else x.like(result, margins=x.margins)


@rule(torch.Tensor.expand_as, torch.Tensor.expand)
def _expand(operation: Operation, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Typically a channel gate, `gate.expand_as(x)`."""
    if not isinstance(x, TiledTensor):
        return x.expand(meta_result(operation, x, *args, **kwargs).shape)
    shape = meta_result(operation, x, *args, **kwargs).shape
    if tuple(shape[dim] for dim in x.dims) != x.extent:
        raise UntileableError("Broadcasting along a tiled dimension")
    return x.like(x.local.expand(resized(shape, x.dims, [-1] * len(x.dims))))


@rule(torch.Tensor.is_contiguous)
def _is_contiguous(operation: Operation, *args: Any, **kwargs: Any) -> bool:
    return True  # tiles may differ in this and must not branch apart; no rule needs it


@rule(*(getattr(torch.Tensor, f"new_{name}") for name in ("empty", "full", "ones", "tensor", "zeros")))
def _new(operation: Operation, x: TiledTensor, *args: Any, **kwargs: Any) -> Any:
    return operation(x.held, *args, **kwargs)


def is_in_place(operation: Operation, kwargs: dict[str, Any]) -> bool:
    name = getattr(operation, "__name__", "")
    if name.endswith("__"):
        return name.startswith("__i") and name != "__invert__"
    return name.endswith("_") or bool(kwargs.get("inplace"))


def common_margins(tensors: Sequence[TiledTensor]) -> tuple[int, ...]:
    return tuple(min(margins) for margins in zip(*(tensor.margins for tensor in tensors), strict=True))


def tile_of(value: Any, like: TiledTensor) -> Any:
    """The part of any operand that meets what this rank holds of `like`, under broadcasting."""
    if isinstance(value, TiledTensor):
        return value.within(like.margins)
    if isinstance(value, torch.Tensor):
        for dim, length, span in zip(like.dims, like.extent, like.tiling.box(like.extent, like.margins), strict=True):
            if -dim <= value.ndim and value.shape[dim] != 1:
                if length == 1:
                    raise UntileableError("Broadcasting along a tiled dimension")
                if value.shape[dim] != length:
                    raise RuntimeError(f"The shapes {tuple(like.shape)} and {tuple(value.shape)} do not broadcast.")
                value = cut(value, [dim], (span,))
    return value
