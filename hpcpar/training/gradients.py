"""The norm of the whole model's gradient, for the metrics and for clipping."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from hpcpar.runtime.group import Group


class Gradients:
    def __init__(
        self,
        held: Sequence[torch.Tensor],
        counted: Sequence[torch.Tensor],
        replica: Group,
        device: torch.device,
        clip: float | None,
        distance: bool,
    ) -> None:
        """Of the parameters `held`, this rank counts some: each is `counted` by one rank of a replica."""
        self._held = held
        self._counted = counted
        self._replica = replica
        self._device = device
        self._clip = clip
        self._distance = distance
        self.previous: list[torch.Tensor] | None = None

    def measure_and_clip(self) -> dict[str, Any]:
        """Call it once the gradients are summed. Returns this rank's parts of the squared norm and distance."""
        squares = self._squares([parameter.grad for parameter in self._counted if parameter.grad is not None])
        parts = {"grad_norm": squares, "grad_distance": self._moved() if self._distance else math.nan}
        if self._clip is not None:
            own = squares.clone() if torch.is_tensor(squares) else torch.tensor(squares, dtype=torch.float64)
            norm = self._replica.all_reduce(own, "idle").sqrt()
            factor = (self._clip / (norm + 1e-6)).clamp(max=1)  # as torch's clip_grad_norm_
            if gradients := [parameter.grad for parameter in self._held if parameter.grad is not None]:
                torch._foreach_mul_(gradients, factor.to(gradients[0].dtype))
        return parts

    @torch.no_grad()
    def _moved(self) -> Any:
        now = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense().clone() for p in self._counted]
        before, self.previous = self.previous, now
        return (
            math.nan if before is None else self._squares([old.sub_(new) for old, new in zip(before, now, strict=True)])
        )

    def _squares(self, tensors: list[torch.Tensor]) -> Any:
        """On a GPU it stays there; on a CPU, a number is quicker."""
        if not tensors:
            return torch.zeros((), dtype=torch.float64, device=self._device)
        norms = torch._foreach_norm([tensor.coalesce().values() if tensor.is_sparse else tensor for tensor in tensors])
        if self._device.type == "cpu":
            return sum(norm * norm for norm in map(float, norms))
        return torch.stack(norms).double().square().sum()
