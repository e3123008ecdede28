"""Normalisation with the statistics of the whole image."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from hpcpar.parallel.regions import cut, relative
from hpcpar.parallel.spatial.halo import stack_over_tiles
from hpcpar.parallel.spatial.tensor import Operation, TiledTensor, UntileableError, rule
from hpcpar.runtime.group import Group

Maybe = torch.Tensor | None


@rule(F.batch_norm)
def _batch_norm(
    operation: Operation,
    input: TiledTensor,
    running_mean: Maybe,
    running_var: Maybe,
    weight: Maybe = None,
    bias: Maybe = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> torch.Tensor:
    held, margins = _require_channels(operation, input, weight, bias).held, input.margins
    if not training:
        return input.like(operation(held, running_mean, running_var, weight, bias, False, momentum, eps), (), margins)
    count = input.numel() // input.shape[1]
    own = partial(
        cut, dims=input.dims, box=relative(input.tiling.box(input.extent), input.tiling.box(input.extent, margins))
    )
    mean, variance = _statistics(own(held.detach()), count, input.tiling.group)
    if running_mean is not None and running_var is not None:
        running_mean.lerp_(mean.to(running_mean.dtype), momentum)
        running_var.lerp_((variance * (count / (count - 1))).to(running_var.dtype), momentum)
    return input.like(
        _Normalize.apply(held, weight, bias, mean, variance, eps, count, input.tiling.group, own), (), margins
    )


@rule(F.group_norm)
def _group_norm(
    operation: Operation,
    input: TiledTensor,
    num_groups: int,
    weight: Maybe = None,
    bias: Maybe = None,
    eps: float = 1e-5,
) -> torch.Tensor:
    return _scale(
        input, *_group_statistics(_require_channels(operation, input, weight, bias), num_groups), weight, bias, eps
    )


@rule(F.instance_norm)
def _instance_norm(
    operation: Operation,
    input: TiledTensor,
    running_mean: Maybe = None,
    running_var: Maybe = None,
    weight: Maybe = None,
    bias: Maybe = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> torch.Tensor:
    if not use_input_stats:
        return F.batch_norm(input, running_mean, running_var, weight, bias, False, momentum, eps)
    mean, variance = _group_statistics(_require_channels(operation, input, weight, bias), input.shape[1])
    if running_mean is not None and running_var is not None:
        count = math.prod(input.shape[2:])
        running_mean.lerp_(mean.detach().mean(0).to(running_mean.dtype), momentum)
        running_var.lerp_((variance.detach().mean(0) * (count / (count - 1))).to(running_var.dtype), momentum)
    return _scale(input, mean, variance, weight, bias, eps)


@rule(F.layer_norm)
def _layer_norm(
    operation: Operation,
    input: TiledTensor,
    normalized_shape: Sequence[int],
    weight: Maybe = None,
    bias: Maybe = None,
    eps: float = 1e-5,
) -> torch.Tensor:
    dims = tuple(range(-len(normalized_shape), 0))
    if not set(dims) & set(input.dims):
        return input.like(operation(input.local, normalized_shape, weight, bias, eps))
    result = (input - input.mean(dims, keepdim=True)) * torch.rsqrt(input.var(dims, correction=0, keepdim=True) + eps)
    result = result if weight is None else result * weight
    return result if bias is None else result + bias


@rule(F.local_response_norm)
def _local_response_norm(operation: Operation, input: TiledTensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return input.like(operation(_require_channels(operation, input).local, *args, **kwargs))


def _require_channels(operation: Operation, x: Any, *others: Any) -> TiledTensor:
    if not isinstance(x, TiledTensor) or any(isinstance(other, TiledTensor) for other in others):
        raise UntileableError(f"{operation.__name__} with a tiled weight")
    if min(x.dims) < 2 - x.ndim:
        raise UntileableError(f"{operation.__name__} of a tensor that is tiled along its samples or channels")
    return x


def _group_statistics(x: TiledTensor, groups: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The mean and variance of each sample's groups, repeated for each channel, with their gradients."""
    tile = x.within((0,) * len(x.dims))
    grouped = tile.to(torch.promote_types(tile.dtype, torch.float32)).unflatten(1, (groups, -1))
    variance, mean = torch.var_mean(grouped, tuple(range(2, grouped.ndim)), correction=0)
    part = torch.full_like(mean, tile.numel() / x.numel())
    mean, variance = _join(stack_over_tiles(torch.stack([mean, variance, part]), x.tiling.group))
    return mean.repeat_interleave(x.shape[1] // groups, 1), variance.repeat_interleave(x.shape[1] // groups, 1)


def _scale(x: TiledTensor, mean: torch.Tensor, variance: torch.Tensor, weight: Maybe, bias: Maybe, eps: float) -> Any:
    """One multiply-add, so that the backward pass needs nothing but the input."""
    slope = torch.rsqrt(variance + eps) * (1 if weight is None else weight)
    offset = (0 if bias is None else bias) - mean * slope
    shape = (*slope.shape, *[1] * (x.ndim - 2))
    return x.like(torch.addcmul(offset.view(shape), x.held, slope.view(shape)).to(x.dtype), (), x.margins)


def _join(tiles: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """From each tile's mean, variance and part of the whole, the whole's mean and variance. Nothing large cancels."""
    means, variances, parts = tiles.unbind(1)
    mean = (parts * means).sum(0)
    return mean, (parts * (variances + (means - mean) ** 2)).sum(0)


def _statistics(tile: torch.Tensor, count: int, group: Group) -> tuple[torch.Tensor, torch.Tensor]:
    """Each channel's mean and variance over all tiles."""
    tile = tile.to(torch.promote_types(tile.dtype, torch.float32))
    if tile.is_meta:  # the fused operation has no meta kernel
        return tile.new_empty(tile.shape[1]), tile.new_empty(tile.shape[1])
    mean, variance = torch.batch_norm_update_stats(tile, None, None, 0.0)
    part = torch.full_like(mean, tile.numel() / tile.shape[1] / count)
    return _join(group.all_gather(torch.stack([mean, variance, part])))


class _Normalize(torch.autograd.Function):
    """Normalises by given statistics, but differentiates as if it had computed them. It saves only its input."""

    @staticmethod
    def forward(
        ctx: Any,
        tile: torch.Tensor,
        weight: Maybe,
        bias: Maybe,
        mean: torch.Tensor,
        variance: torch.Tensor,
        eps: float,
        count: int,
        group: Group,
        own: Callable[[torch.Tensor], torch.Tensor],
    ) -> torch.Tensor:
        weight = torch.ones_like(mean) if weight is None else weight
        ctx.save_for_backward(tile, weight, mean, variance)
        ctx.eps, ctx.count, ctx.group, ctx.own = eps, count, group, own
        return F.batch_norm(tile, mean, variance, weight, bias, False, 0.0, eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Maybe, ...]:
        tile, weight, mean, variance = ctx.saved_tensors
        for_tile, for_weight, for_bias = ctx.needs_input_grad[:3]
        inverse = torch.rsqrt(variance + ctx.eps)
        by_tile, by_weight, by_bias = torch.ops.aten.native_batch_norm_backward(
            gradient, tile, weight, mean, variance, mean, inverse, False, ctx.eps, [for_tile, True, True]
        )
        if for_tile:
            # That held the statistics fixed. What flows through them is linear in the normalised input,
            # and reaches only the tile's own positions: margins had no part in the statistics.
            slope, offset = ctx.group.all_reduce(torch.stack([by_weight, by_bias])) * (weight * inverse / ctx.count)
            ctx.own(by_tile).sub_(F.batch_norm(ctx.own(tile), mean, variance, slope, offset, False, 0.0, ctx.eps))
        return by_tile, by_weight if for_weight else None, by_bias if for_bias else None, *[None] * 6
