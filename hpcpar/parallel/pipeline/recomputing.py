"""Keeps only what enters some layers, and runs them again when the backward pass needs their activations."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils import checkpoint

from hpcpar.parallel.packing import Tiles, copies_unchanged, pack
from hpcpar.parallel.pipeline.splitting import Stage
from hpcpar.runtime.randomness import rewinding

Buffers = list[tuple[nn.Module, str, torch.Tensor]]


def recomputed(
    layers: Stage, values: Sequence[Any], tiles: Tiles | None, context: Callable[[], AbstractContextManager[Any]]
) -> Any:
    """`layers(*values)`. Both runs are inside `context`."""
    form, tensors = pack(values, tiles)
    before = [
        (each, name, buffer.clone()) for each in layers.modules() for name, buffer in each.named_buffers(recurse=False)
    ]

    modes = torch.overrides._get_current_function_mode_stack()  # the backward pass leaves them

    draws = random.getstate(), np.random.get_state()  # checkpoint itself rewinds only torch's generators

    def run(*tensors: torch.Tensor) -> Any:
        copies = [tensor.clone() for tensor in tensors]  # the layers may change their inputs in place
        with context(), copies_unchanged(form.slots, copies, "train.recompute"):
            return layers(*form.fill(copies, tiles))

    # Every tile must run to the end, since its neighbours may still need halos.
    with checkpoint.set_checkpoint_early_stop(False):
        return checkpoint.checkpoint(
            run, *tensors, use_reentrant=False, context_fn=lambda: (nullcontext(), _as_before(before, modes, draws))
        )


@contextmanager
def _as_before(buffers: Buffers, modes: Sequence[Any], draws: tuple[Any, Any]) -> Iterator[None]:
    """Modules use copies of their earlier buffers, so that running statistics see each micro-batch once."""
    own = [(module, name, module._buffers[name]) for module, name, _ in buffers]
    for module, name, buffer in buffers:
        module._buffers[name] = buffer
    try:
        with ExitStack() as stack, rewinding(torch.device("cpu")):
            random.setstate(draws[0])
            np.random.set_state(draws[1])
            for mode in modes:
                stack.enter_context(mode)
            yield
    finally:
        for module, name, original in own:
            module._buffers[name] = original
