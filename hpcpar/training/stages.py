"""Divides a model as the layout asks, and keeps only one rank's stage of it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from hpcpar.config.experiment import Pipeline
from hpcpar.config.layout import Layout
from hpcpar.parallel.pipeline.planning import choose_cuts, named_cuts
from hpcpar.parallel.pipeline.splitting import Layers


class Division:
    """A model with its cuts. A single stage has none, and is the model itself, never traced."""

    def __init__(self, model: nn.Module, pipeline: Pipeline) -> None:
        self.model = model
        self._split = pipeline.split
        self._named = named_cuts(model, pipeline.split, pipeline.stages)
        self._layers = Layers(model, self._named) if pipeline.stages > 1 else None

    def choose_cuts(self, layout: Layout, example: Any) -> list[str]:
        if self._layers is None or self._named:
            return self._named
        return choose_cuts(self._layers, self._split, [math.prod(grid) for grid in layout.grids], example)

    def owners(self, cuts: list[str]) -> dict[str, int]:
        """The stage of each parameter, buffer and entry of the state_dict, by name."""
        if self._layers is None:
            tensors = (*self.model.named_parameters(), *self.model.named_buffers())
            return dict.fromkeys([*self.model.state_dict(), *(name for name, _ in tensors)], 0)
        return self._layers.owners(cuts)

    def forward(self, cuts: list[str], stage: int, device: torch.device) -> Callable[..., Any]:
        return self.model if self._layers is None else self._layers.stage(cuts, stage).to(device)


class Holding:
    """One stage's part of a model's state. The rest is released, but every name stays."""

    def __init__(self, model: nn.Module, owners: dict[str, int], stage: int) -> None:
        self.model = model
        self._names = {name for name, owner in owners.items() if owner == stage}
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if name not in self._names:
                tensor.data = tensor.new_empty(0)

    def parameters(self) -> list[torch.Tensor]:
        return [parameter for name, parameter in self.model.named_parameters() if name in self._names]

    def buffers(self) -> list[torch.Tensor]:
        return [buffer for name, buffer in self.model.named_buffers() if name in self._names]

    def state(self) -> dict[str, Any]:
        """This stage's entries of the state_dict, on the CPU, each in memory of its own and in the usual order."""
        return {
            name: value.to("cpu", memory_format=torch.contiguous_format, copy=True) if torch.is_tensor(value) else value
            for name, value in self.model.state_dict().items()
            if name in self._names
        }
