"""Divides a model as the layout asks, and keeps only one rank's stage of it."""

from __future__ import annotations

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
        return choose_cuts(self._layers, self._split, layout.widths, example)

    def owners(self, cuts: list[str]) -> dict[str, int]:
        """The stage of each parameter, buffer and entry of the state_dict, by name."""
        if self._layers is None:
            tensors = (*self.model.named_parameters(), *self.model.named_buffers())
            return dict.fromkeys([*self.model.state_dict(), *(name for name, _ in tensors)], 0)
        return self._layers.owners(cuts)

    def forward(self, cuts: list[str], stage: int, device: torch.device) -> Callable[..., Any]:
        return self.model if self._layers is None else self._layers.stage(cuts, stage).to(device)


class Holding:
    """The part of a model's state that a rank's stages use. The rest is released, but every name stays."""

    def __init__(self, model: nn.Module, owners: dict[str, int], stages: set[int]) -> None:
        self.model = model
        self.owners = owners
        self._stages = {name: stage for name, stage in owners.items() if stage in stages}
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if name not in self._stages:
                tensor.data = tensor.new_empty(0)

    def move(self, device: torch.device, channels_last: bool) -> None:
        self.model.to(device)
        for parameter in self.model.parameters():
            if channels_last and parameter.ndim == 4:
                parameter.data = parameter.data.to(memory_format=torch.channels_last)

    def parameters(self, stage: int | None = None) -> list[torch.Tensor]:
        return [parameter for name, parameter in self.model.named_parameters() if self._holds(name, stage)]

    def buffers(self, stage: int | None = None) -> list[torch.Tensor]:
        return [buffer for name, buffer in self.model.named_buffers() if self._holds(name, stage)]

    def state(self, stage: int, gradients: bool = False) -> dict[str, Any]:
        """A stage's entries of the state_dict, or its gradients: on the CPU, contiguous, each in memory of its own."""
        entries = {name: p.grad for name, p in self.model.named_parameters()} if gradients else self.model.state_dict()
        return {
            name: value.to("cpu", memory_format=torch.contiguous_format, copy=True) if torch.is_tensor(value) else value
            for name, value in entries.items()
            if self._holds(name, stage)
        }

    def _holds(self, name: str, stage: int | None) -> bool:
        return name in self._stages and stage in (None, self._stages[name])
