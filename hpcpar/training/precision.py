"""`train.precision`: the type of the weights, mixed precision, and the loss scale that fp16 needs."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from hpcpar.runtime.group import Group

_MIXED = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Precision:
    def __init__(self, name: str, device: torch.device) -> None:
        self.dtype = torch.float64 if name == "fp64" else torch.float32  # of weights, also in mixed precision
        self.mixed = _MIXED.get(name)
        self.device = device

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self.mixed) if self.mixed else nullcontext()

    def place(self, batch: Any) -> Any:
        """Move a batch to the device, with its floating-point tensors in the weights' type."""
        if isinstance(batch, torch.Tensor):
            return batch.to(self.device, self.dtype if batch.is_floating_point() else None, non_blocking=True)
        return None if batch is None else tree_map_only(torch.Tensor, self.place, batch)


class LossScale:
    """Keeps fp16 gradients from underflowing. torch's GradScaler cannot make the stages of a pipeline skip together."""

    _GROW_AFTER = 2000  # steps without an overflow

    def __init__(self, enabled: bool, device: torch.device) -> None:
        self.value = 2.0**16 if enabled else 1.0
        self.enabled = enabled
        self._device = device
        self.good_steps = 0

    def unscale(self, parameters: list[torch.Tensor], team: Group) -> bool:
        """Bring the gradients back to their true size, and return whether the step may be taken."""
        if not self.enabled:
            return True
        overflows = torch.zeros(1, device=self._device)
        if gradients := [parameter.grad for parameter in parameters if parameter.grad is not None]:
            inverse = torch.full((1,), 1 / self.value, device=self._device)
            torch._amp_foreach_non_finite_check_and_unscale_(gradients, overflows, inverse)
        if team.all_reduce(overflows, "idle").item():
            self.value, self.good_steps = self.value / 2, 0
            return False
        self.good_steps += 1
        if self.good_steps % self._GROW_AFTER == 0:
            self.value *= 2
        return True
