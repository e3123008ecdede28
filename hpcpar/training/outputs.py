"""How many classes a model scores, found without changing it."""

from __future__ import annotations

import warnings
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from hpcpar.runtime.meta import copy_to
from hpcpar.runtime.randomness import rewinding
from hpcpar.training.precision import Precision

_CPU, _META = torch.device("cpu"), torch.device("meta")
_MOST_INPUTS, _MOST_WEIGHTS = 2**20, 2**27  # for a run with values, in every rank


def count_outputs(model: nn.Module, example: Any, dtype: torch.dtype) -> int | None:
    """None for a model that does not return one tensor, or that needs values and is too large to run on the host."""
    inputs = sum(leaf.numel() for leaf in tree_leaves(example) if isinstance(leaf, torch.Tensor))
    is_small = inputs <= _MOST_INPUTS and sum(map(torch.numel, model.parameters())) <= _MOST_WEIGHTS
    for device in (_META, _CPU) if is_small else (_META,):
        # What is wrong with the model shows in its first step, with a traceback.
        with suppress(Exception), rewinding(_CPU), torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            stand_in = copy_to(model, device).eval()
            batch = Precision("fp64" if dtype == torch.float64 else "fp32", device).place(example)
            with device:
                outputs = stand_in(batch)
            return outputs.shape[1] if isinstance(outputs, torch.Tensor) and outputs.ndim > 1 else None
    return None
