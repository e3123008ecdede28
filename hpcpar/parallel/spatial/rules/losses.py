"""Losses with a value at every position. Each tile scores its own positions, and only the totals are exchanged."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional as F

from hpcpar.parallel.regions import cut
from hpcpar.parallel.spatial.rules.pointwise import pointwise
from hpcpar.parallel.spatial.tensor import Operation, TiledTensor, UntileableError, rule


@rule(
    F.mse_loss,
    F.l1_loss,
    F.smooth_l1_loss,
    F.huber_loss,
    F.binary_cross_entropy,
    F.binary_cross_entropy_with_logits,
    F.poisson_nll_loss,
)
def _elementwise(operation: Operation, *args: Any, reduction: str = "mean", **kwargs: Any) -> Any:
    _require_usual(operation, kwargs)
    if kwargs.get("weight") is not None and "cross_entropy" not in operation.__name__:
        raise UntileableError(f"{operation.__name__} with a weight")
    return _reduce(pointwise(operation, *args, reduction="none", **kwargs), reduction)


@rule(F.cross_entropy, F.nll_loss)
def _by_class(operation: Operation, input: Any, target: Any, reduction: str = "mean", **kwargs: Any) -> Any:
    _require_usual(operation, kwargs)
    like = input if isinstance(input, TiledTensor) else target
    if min(like.dims) < 2 - input.ndim or any(
        isinstance(t, TiledTensor) and t.dims != like.dims for t in (input, target)
    ):
        raise UntileableError(f"{operation.__name__} of scores that are not samples x classes x positions")
    if input.shape[2:] != target.shape[2 - input.ndim :]:
        raise RuntimeError(f"Scores of the shape {tuple(input.shape)} do not fit targets of {tuple(target.shape)}.")
    box = like.tiling.box(like.extent)
    scores, labels = (t.local if isinstance(t, TiledTensor) else cut(t, like.dims, box) for t in (input, target))
    losses = like.like(operation(scores, labels.contiguous(), reduction="none", **kwargs))
    if reduction != "mean" or target.is_floating_point():
        return _reduce(losses, reduction)
    counted, weight = labels != kwargs.get("ignore_index", -100), kwargs.get("weight")
    weights = counted if weight is None else weight[labels * counted] * counted
    return _reduce(losses, "sum") / like.like(weights).sum()


def _require_usual(operation: Operation, kwargs: dict[str, Any]) -> None:
    if kwargs.get("size_average") is not None or kwargs.get("reduce") is not None:
        raise UntileableError(f"{operation.__name__} with size_average or reduce")


def _reduce(losses: torch.Tensor, reduction: str) -> torch.Tensor:
    if reduction == "none":
        return losses
    total = losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32))
    return total / losses.numel() if reduction == "mean" else total
