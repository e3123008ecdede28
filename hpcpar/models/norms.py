"""`norm: group`. GroupNorm looks at one sample at a time, so it does not matter how a batch is divided."""

from __future__ import annotations

from torch import nn

from hpcpar.models.arguments import require_norm

_MOST_GROUPS = 32


def with_norm(model: nn.Module, norm: str) -> nn.Module:
    """The model itself; for `group`, with a GroupNorm in the place of each BatchNorm."""
    require_norm(norm)
    if norm == "group":
        for parent in list(model.modules()):
            for name, child in list(parent.named_children()):
                if isinstance(child, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d):
                    setattr(parent, name, _group_norm(child))
    return model


def _group_norm(old: nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d) -> nn.GroupNorm:
    channels = old.num_features
    # A group of one channel would turn a 1x1 image into a constant.
    groups = max((n for n in range(1, min(_MOST_GROUPS, channels // 2) + 1) if channels % n == 0), default=1)
    new = nn.GroupNorm(groups, channels, old.eps, old.affine)
    if old.affine:
        new.weight, new.bias = old.weight, old.bias  # some models start them at zero
    return new
