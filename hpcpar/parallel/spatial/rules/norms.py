"""Normalisation with the statistics of the whole image."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from hpcpar.parallel.spatial.rules.arguments import require_image
from hpcpar.parallel.spatial.tensor import Operation, TiledTensor, rule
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
    local = require_image(operation, input, weight, bias).local
    if not training:
        return input.like(operation(local, running_mean, running_var, weight, bias, False, momentum, eps))
    count = input.shape[0] * math.prod(input.extent)
    mean, variance = _statistics(local.detach(), count, input.tiling.group)
    if running_mean is not None and running_var is not None:
        running_mean.lerp_(mean.to(running_mean.dtype), momentum)
        running_var.lerp_((variance * (count / (count - 1))).to(running_var.dtype), momentum)
    return input.like(_Normalize.apply(local, weight, bias, mean, variance, eps, count, input.tiling.group))


def _statistics(tile: torch.Tensor, count: int, group: Group) -> tuple[torch.Tensor, torch.Tensor]:
    """Each channel's mean and variance over all tiles, joined from each tile's own so that nothing large cancels."""
    tile = tile.to(torch.promote_types(tile.dtype, torch.float32))
    if tile.is_meta:  # the fused operation has no meta kernel
        return tile.new_empty(tile.shape[1]), tile.new_empty(tile.shape[1])
    mean, variance = torch.batch_norm_update_stats(tile, None, None, 0.0)
    part = torch.full_like(mean, tile.numel() / tile.shape[1] / count)
    means, variances, parts = group.all_gather(torch.stack([mean, variance, part])).unbind(1)
    mean = (parts * means).sum(0)
    return mean, (parts * (variances + (means - mean) ** 2)).sum(0)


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
    ) -> torch.Tensor:
        weight = torch.ones_like(mean) if weight is None else weight
        ctx.save_for_backward(tile, weight, mean, variance)
        ctx.eps, ctx.count, ctx.group = eps, count, group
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
            # That held the statistics fixed. What flows through them is linear in the normalised input.
            slope, offset = ctx.group.all_reduce(torch.stack([by_weight, by_bias])) * (weight * inverse / ctx.count)
            by_tile -= F.batch_norm(tile, mean, variance, slope, offset, False, 0.0, ctx.eps)
        return by_tile, by_weight if for_weight else None, by_bias if for_bias else None, *[None] * 5
