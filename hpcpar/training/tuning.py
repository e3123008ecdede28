"""Speed-ups that are on by default, wherever they help and cannot break a model."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from hpcpar.runtime.meta import meta_batch, meta_module
from hpcpar.training.precision import Precision


def suits_channels_last(model: nn.Module, example: Any, precision: Precision) -> bool:
    """oneDNN is faster in this order, and so are tensor cores. fp64 uses neither."""
    helps = precision.mixed if precision.device.type == "cuda" else precision.dtype == torch.float32
    modules = list(model.modules())
    if not helps or not any(isinstance(module, nn.Conv2d) for module in modules):
        return False
    if any(tensor.ndim == 5 for tensor in (*model.parameters(), *model.buffers())):
        return False
    return all(type(module).__module__.startswith("torch.nn.") for module in modules) or _never_views(model, example)


def can_fuse_optimizer(model: nn.Module) -> bool:
    sparse = any(getattr(module, "sparse", False) is True for module in model.modules())
    return not sparse and not any(parameter.is_complex() for parameter in model.parameters())


def _never_views(model: nn.Module, example: Any) -> bool:
    """`x.view(n, -1)`, as many models write it, raises on a channels-last tensor."""
    try:
        copy = meta_module(model)
        with torch.device("meta"), torch.no_grad(), _RefuseViews():
            for training in (True, False):
                copy.train(training)(meta_batch(example))
    except Exception:
        return False
    return True


class _RefuseViews(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ("view", "view_as", "as_strided", "data_ptr") and args[0].ndim >= 4:
            raise ValueError("The model depends on the order of a tensor in memory.")
        return func(*args, **(kwargs or {}))
