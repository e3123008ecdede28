"""The plug point that keeps replicas together, and its usual variant: summing gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

import torch

from hpcpar.parallel.replicas.flat import Flat, by_type
from hpcpar.runtime.group import Group

Buffers = Callable[[], list[torch.Tensor]]  # asked anew each time, since a module may replace a buffer


class Sync(Protocol):
    @property
    def team(self) -> Group:
        """The ranks that take this optimiser step together."""

    @property
    def alone(self) -> bool:
        """Whether that is this replica alone, on the mean loss of its own part of the batch."""

    def before_step(self, step: int) -> None: ...

    def after_backward(self) -> None: ...

    def after_step(self, samples: int) -> None:
        """`samples` is how many this replica took."""

    def settle(self) -> None:
        """Let every replica come to a pause."""

    def after_epoch(self) -> None:
        """Leave every replica with the same model, to be validated and saved."""


class GradientSum:
    """Each loss is already weighted by its part of the batch, so the sum of the gradients is that of the mean."""

    alone = False

    def __init__(self, stages: Sequence[StageSum], team: Group) -> None:
        """A rank that holds two stages lists them in order, as its peers do."""
        self._stages = stages
        self.team = team

    def before_step(self, step: int) -> None:
        pass

    def after_backward(self) -> None:
        for stage in self._stages:
            stage.sum_gradients()

    def after_step(self, samples: int) -> None:
        pass

    def settle(self) -> None:
        pass

    def after_epoch(self) -> None:
        for stage in self._stages:
            stage.share_buffers()


class StageSum:
    """The ranks that hold one stage: its tiles, local replicas, copies and replicas; or two that share weights."""

    def __init__(self, parameters: Sequence[torch.Tensor], buffers: Buffers, group: Group) -> None:
        self._group = group
        self._buffers = buffers
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        # The spare elements count the ranks on which each parameter has a gradient.
        self._flats = [Flat(kind, spare=len(kind)) for kind in by_type(trained)]

    @torch.no_grad()
    def sum_gradients(self) -> None:
        for flat in self._flats:
            complete = self._fill(flat)
            self._group.wait_for_all(flat.buffer.device)
            self._group.all_reduce(flat.buffer)
            # An optimiser skips a parameter without a gradient, but would decay one whose gradient is zero.
            used = [True] * len(flat.views) if complete else flat.spare.ne(0).tolist()
            for parameter, view, is_used in zip(flat.tensors, flat.views, used, strict=True):
                parameter.grad = view if is_used else None

    def share_buffers(self) -> None:
        self._group.broadcast(self._buffers())

    def _fill(self, flat: Flat) -> bool:
        """Copy the gradients in, and return whether every parameter has one."""
        with self._group.clock.section("comm"):
            views, gradients = [], []
            flat.spare.fill_(1)
            for index, (parameter, view) in enumerate(zip(flat.tensors, flat.views, strict=True)):
                if (gradient := parameter.grad) is None:
                    view.zero_()
                    flat.spare[index] = 0
                else:
                    views.append(view)
                    gradients.append(gradient.to_dense() if gradient.is_sparse else gradient)
            if views:
                torch._foreach_copy_(views, gradients)
        return len(views) == len(flat.views)
