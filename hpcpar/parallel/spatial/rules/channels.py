"""Operations along dimensions that are not tiled, which each tile runs for itself."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional as F

from hpcpar.parallel.spatial.rules.arguments import every_form, from_end, without
from hpcpar.parallel.spatial.tensor import RULES, Operation, TiledTensor, UntileableError, rule


def along(operation: Operation, x: TiledTensor, dim: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run an operation whose arguments say that it works along `dim`, one dimension or several."""
    dims = [from_end(each, x.ndim) for each in ([dim] if isinstance(dim, int) else dim or range(x.ndim))]
    if set(dims) & set(x.dims):
        raise UntileableError(f"{operation.__name__} along a tiled dimension")
    result = operation(x.local, *args, **kwargs)
    if isinstance(result, torch.Tensor):
        return without(x, result, dims)
    return type(result)([without(x, part, dims) for part in result])


def _register(position: int, default: int | None, *operations: Operation) -> None:
    """`position` is that of `dim` among the arguments after the input."""

    def apply(operation: Operation, input: TiledTensor, *args: Any, **kwargs: Any) -> Any:
        return along(
            operation, input, args[position] if len(args) > position else kwargs.get("dim", default), *args, **kwargs
        )

    RULES.update(dict.fromkeys(operations, apply))


_register(0, None, *every_form("argmax", "argmin", "cumsum", "log_softmax", "logsumexp", "prod", "select", "softmax"))
_register(0, 0, *every_form("unbind"))
_register(0, -1, F.glu)
_register(1, 0, *every_form("chunk", "split", "tensor_split"))
_register(1, 1, F.normalize)
_register(1, -1, *every_form("topk"))
_register(1, None, *every_form("repeat_interleave"))


@rule(torch.gather, torch.Tensor.gather)
def _gather(operation: Operation, input: Any, dim: int, index: Any) -> Any:
    if not (
        isinstance(input, TiledTensor) and getattr(index, "extent", None) == input.extent and index.dims == input.dims
    ):
        raise UntileableError("gather by an index that is not tiled like its input")
    return along(operation, input, dim, dim, index.local)


@rule(torch.Tensor.repeat)
def _repeat(operation: Operation, x: TiledTensor, *counts: Any) -> Any:
    counts = tuple(counts[0]) if isinstance(counts[0], Sequence) else counts
    if any(counts[dim] != 1 for dim in x.dims):
        raise UntileableError("repeat along a tiled dimension")
    return x.like(x.local.repeat(counts))


@rule(F.channel_shuffle)
def _channel_shuffle(operation: Operation, input: TiledTensor, groups: int) -> Any:
    return along(operation, input, 1, groups)


@rule(F.linear)
def _linear(operation: Operation, input: Any, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
    if not isinstance(input, TiledTensor) or isinstance(weight, TiledTensor):
        raise UntileableError("linear with a tiled weight")
    return along(operation, input, -1, weight, bias)


@rule(F.one_hot)
def _one_hot(operation: Operation, input: TiledTensor, num_classes: int = -1) -> Any:
    classes = int(input.max()) + 1 if num_classes < 0 else num_classes
    return input.moved(operation(input.local, classes), [dim - 1 for dim in input.dims])
