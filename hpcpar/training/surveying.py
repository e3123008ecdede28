"""What can be learnt about a model before it trains, without changing it."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from hpcpar.config.errors import InputError
from hpcpar.config.experiment import Experiment
from hpcpar.config.layout import Layout
from hpcpar.config.pipelines import beyond_torch, needs_torch
from hpcpar.parallel.pipeline.profiling import Layer, Profiler
from hpcpar.parallel.pipeline.splitting import Layers
from hpcpar.parallel.replicas.batchnorm import SyncBatchNorm
from hpcpar.parallel.spatial.tensor import Tiling, explaining
from hpcpar.parallel.step import MicroBatch
from hpcpar.runtime.clock import Clock
from hpcpar.runtime.group import Rehearsal
from hpcpar.runtime.meta import copy_to, meta_batch, meta_module
from hpcpar.runtime.randomness import host_state, rewinding
from hpcpar.training import components, tuning
from hpcpar.training.objective import Objective, Tally
from hpcpar.training.precision import Precision

_MOST_SWEEPS, _SWEEPING_SECONDS = 4, 10.0
_WORTH_REPEATING = 0.03  # seconds for a micro-batch


def batch_norms(model: nn.Module) -> list[str]:
    """The layers whose results, or running statistics, depend on which samples share a micro-batch."""
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, _BatchNorm) or (isinstance(module, _NormBase) and module.track_running_stats)
    ]


def require_splittable_batch(experiment: Experiment, model: nn.Module) -> None:
    if experiment.parallel.pipeline.microbatches == "auto" and (norms := batch_norms(model)):
        raise InputError(
            f"The layer {norms[0]} takes statistics over each micro-batch, so their number changes the result. "
            "Write a number, or use GroupNorm.",
            "parallel.pipeline.microbatches",
        )
    if any(isinstance(module, nn.SyncBatchNorm) for module in model.modules()):
        message = (
            "nn.SyncBatchNorm would wait for ranks that run other layers. Use BatchNorm, with train.sync_batchnorm."
        )
        raise InputError(message, "model")


def warnings(experiment: Experiment, model: nn.Module) -> list[str]:
    parallel = experiment.parallel
    if parallel.dbs and parallel.replicas > 1 and not experiment.train.sync_batchnorm and (norms := batch_norms(model)):
        return [
            f"The layer {norms[0]} takes statistics over a replica's share, so under DBS the result depends on the "
            "shares. Set train.sync_batchnorm, or use GroupNorm (model.args.norm: group in a built-in model)."
        ]
    return []


def runs_in_torch(experiment: Experiment, model: nn.Module, example: Any) -> bool:
    """Whether torch.distributed.pipelining can run the pipeline. A schedule that needs it is refused if not."""
    pipeline = experiment.parallel.pipeline
    if pipeline.stages == 1 or pipeline.schedule == "gems" or beyond_torch(experiment):
        return False
    if pipeline.fixed_shapes or _keeps_its_shapes(model, example):
        return True
    if pipeline.chunks > pipeline.stages:
        reason = "this model may change them (if it does not, set parallel.pipeline.fixed_shapes)"
        raise InputError.of([needs_torch(pipeline.schedule, reason)])
    return False


def _keeps_its_shapes(model: nn.Module, example: Any) -> bool:
    """A model that runs without values, and draws no number on the host, cannot branch on either."""
    with rewinding(torch.device("cpu")), torch.no_grad():
        before = host_state()
        try:
            copy = meta_module(model).train()
            with torch.device("meta"):
                copy(meta_batch(example))
        except Exception:
            return False
        return host_state() == before


@dataclass
class Surveyor:
    """Profiles the layers as the ranks of a layout would run them."""

    experiment: Experiment
    precision: Precision
    objective: Objective
    channels_last: bool
    clock: Clock

    def __post_init__(self) -> None:
        layout, spatial = Layout.of(self.experiment.parallel), self.experiment.parallel.spatial
        grid, width = max(zip(layout.grids, layout.widths, strict=True), key=lambda each: each[1] * bool(each[0]))
        self._peers = Rehearsal(width if grid else 1, self.precision.device)
        self.tiling = Tiling(self._peers, grid, spatial.fuse) if spatial and grid else None

    def profile(self, layers: Layers, cuts: list[str], microbatch: MicroBatch) -> list[Layer]:
        """The micro-batch is in the first tile of `tiling`, with inputs and targets."""
        device = self.precision.device
        fusable = device.type != "meta" and tuning.can_fuse_optimizer(layers.holder)

        def place(module: nn.Module) -> nn.Module:
            module = copy_to(module, device)
            if self.channels_last:
                tuning.store_channels_last(module)
            return module

        @contextmanager
        def context() -> Iterator[None]:
            shared = SyncBatchNorm(Rehearsal(2, device), self.tiling, 1, microbatch)  # which takes even one sample
            norms = shared if self.experiment.train.sync_batchnorm else nullcontext()
            with self.precision.autocast(), explaining(layers.holder.model), norms:
                yield

        profiler = Profiler(
            place,
            lambda weights: components.build_optimizer(self.experiment.optimizer, weights, fusable),
            context,
            self.clock,
            device,
            self.tiling,
            self._peers,
        )

        def sweep() -> list[Layer]:
            loss = partial(self.objective.total, microbatch, tally=Tally())
            return list(profiler.measure(layers, cuts, microbatch.inputs, microbatch.samples, loss))

        # A shared machine has slow spells, which one sweep would blame on the layers that it was measuring.
        started, profile = time.monotonic(), sweep()
        for _ in range(_MOST_SWEEPS - 1 if sum(layer.seconds for layer in profile) > _WORTH_REPEATING else 0):
            if time.monotonic() - started < _SWEEPING_SECONDS and device.type != "meta":
                for layer, again in zip(profile, sweep(), strict=True):
                    layer.seconds = min(layer.seconds, again.seconds)
                    layer.update_seconds = min(layer.update_seconds, again.update_seconds)
        return profile
