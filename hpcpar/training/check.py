"""The check before submission. It builds all that the ranks would, and runs a tiled layout on the meta device."""

from __future__ import annotations

import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import hpcpar.parallel.spatial.rules  # noqa: F401
from hpcpar.config.errors import InputError
from hpcpar.config.experiment import Experiment
from hpcpar.config.layout import Layout
from hpcpar.data.split import Split, is_dense
from hpcpar.parallel.pipeline.boundary import require_crossable
from hpcpar.parallel.pipeline.solver import Hardware
from hpcpar.parallel.regions import cut, fits
from hpcpar.parallel.spatial.tensor import TiledTensor, Tiling, explaining
from hpcpar.parallel.step import MicroBatch
from hpcpar.runtime.clock import Clock
from hpcpar.runtime.group import Rehearsal
from hpcpar.runtime.meta import meta_batch, meta_module
from hpcpar.training import components, surveying
from hpcpar.training.feed import tile_region
from hpcpar.training.objective import Objective, Tally
from hpcpar.training.planning import candidate_cuts, choose
from hpcpar.training.precision import Precision
from hpcpar.training.rates import Rates
from hpcpar.training.stages import Division

_META = torch.device("meta")
_SAMPLES = 7  # a number that no other dimension is likely to have
_SMALL_SIDES = {2: (128, 256, 512), 3: (32, 64, 128)}  # tried in turn, for images and for volumes


class CrashError(Exception):
    """The user's own code raised; the argument is the key that names it."""


@contextmanager
def _building(key: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise CrashError(key) from error


def check(experiment: Experiment, shrink: bool = False) -> dict[str, Any]:
    """Raise what is wrong, and return `warnings`. With `shrink`, also a smaller image `size` that the model accepts."""
    precision = Precision(experiment.train.precision, _META)
    with _building("data"):
        splits = components.open_data(experiment)
        inputs, targets = {name: split.example() for name, split in splits.items()}["train"]
    with _building("model"):
        model = components.build_model(experiment, splits["train"], inputs, precision.dtype)
    with _building("loss"):
        components.build_criterion(experiment.loss)
    with _building("optimizer"):
        optimizer = components.build_optimizer(experiment.optimizer, list(model.parameters()), fusable=False)
        steps = -(-len(splits["train"]) // experiment.train.batch_size)
        Rates(experiment.optimizer.lr_schedule, optimizer, experiment.train.epochs, steps)
    _check_layout(experiment, model, precision.place(inputs), precision.place(targets))
    size = _small_size(experiment, splits["train"], inputs, precision) if shrink else None
    return {"size": size, "warnings": surveying.warnings(experiment, model)}


def _check_layout(experiment: Experiment, model: nn.Module, inputs: Any, targets: Any) -> None:
    surveying.require_splittable_batch(experiment, model)
    division = Division(model, experiment)
    layout, cuts = division.layout, division.unmeasured_cuts()
    surveying.runs_in_torch(experiment, model, inputs)
    if layout.local_replicas > 1 and experiment.parallel.pipeline.split == "auto":
        with suppress(Exception):  # not every model can run without values
            cuts = _workable_cuts(experiment, division, meta_batch(inputs, _SAMPLES), meta_batch(targets, _SAMPLES))
    division.owners(cuts)
    if layout.grids[0]:
        try:
            _rehearse_tiles(experiment, meta_module(model), cuts, meta_batch(inputs, _SAMPLES), targets)
        except InputError:
            raise
        except Exception:  # not every model can run without values; the ranks will find whatever is wrong with it
            traceback.print_exc()


def _workable_cuts(experiment: Experiment, division: Division, inputs: Any, targets: Any) -> list[str]:
    """Not every cut can lead into local replicas. The planner finds those that can."""
    precision, objective = _without_values(experiment, targets)
    surveyor, ranks = (
        surveying.Surveyor(experiment, precision, objective, False, Clock(_META)),
        division.layout.replica_size,
    )
    assert division.layers and surveyor.tiling
    tile = _first_tile(inputs, tuple(range(2 - inputs.ndim, 0)), surveyor.tiling)
    with torch.device(_META):
        profile = surveyor.profile(
            division.layers, candidate_cuts(experiment, division), MicroBatch(tile, targets, _SAMPLES)
        )
    boundless = Hardware(np.ones(ranks), np.full((ranks, ranks), np.inf), np.full(ranks, np.inf))
    return choose(experiment, division, profile, boundless, latency=0).cuts


def _without_values(experiment: Experiment, targets: Any) -> tuple[Precision, Objective]:
    precision = Precision("fp64" if experiment.train.precision == "fp64" else "fp32", _META)
    return precision, Objective(components.build_criterion(experiment.loss), precision, targets, False, tiles=1)


def _rehearse_tiles(experiment: Experiment, model: nn.Module, cuts: list[str], inputs: Any, targets: Any) -> None:
    """Run the tiled stages as their first tiles would, and the loss too if it is theirs."""
    division, objective = Division(model, experiment), _without_values(experiment, targets)[1]
    layout, batch = division.layout, MicroBatch(None, None, _SAMPLES)
    tilings = [
        Tiling(Rehearsal(layout.widths[stage], _META), grid)
        for stage in layout.chunk_stages
        if (grid := layout.grids[stage])
    ]
    extent = tuple(inputs.shape[2:]) if isinstance(inputs, torch.Tensor) else ()
    tile_region(extent, tilings[0].grid, 0)
    dims, targets = tuple(range(-len(extent), 0)), meta_batch(targets, _SAMPLES)
    for training in (True, False):
        model.train(training)
        values: Any = (_first_tile(inputs, dims, tilings[0]),)
        with torch.device(_META):
            for chunk, tiling in enumerate(tilings):
                values = tree_map_only(TiledTensor, partial(_retile, tiling), values)
                values = division.forward(cuts, chunk, _META, tiling, lambda _: explaining(model))(batch, *values)
                if chunk < len(cuts):
                    dealt = chunk == len(tilings) - 1 and layout.local_replicas > 1
                    require_crossable(values, _SAMPLES if dealt else None)
            if len(tilings) > len(cuts):
                tile = _first_tile(targets, dims, tilings[-1]) if is_dense(targets, extent) else targets
                objective.total(MicroBatch(None, tile, _SAMPLES), values, Tally())


def _retile(tiling: Tiling, x: TiledTensor) -> torch.Tensor:
    return _first_tile(x, x.dims, tiling)


def _first_tile(like: torch.Tensor, dims: tuple[int, ...], tiling: Tiling) -> torch.Tensor:
    whole = torch.empty(like.shape, dtype=like.dtype, device=_META, requires_grad=like.requires_grad).clone()
    extent = [like.shape[dim] for dim in dims]
    return tiling.wrap(cut(whole, dims, tiling.box(extent)), dims, extent) if fits(extent, tiling.grid) else whole


def _small_size(experiment: Experiment, train: Split, inputs: Any, precision: Precision) -> tuple[int, ...] | None:
    if not (isinstance(inputs, torch.Tensor) and inputs.is_floating_point()):
        return None
    for side in _SMALL_SIDES.get(inputs.ndim - 2, ()):
        size = tuple(min(side, length) for length in inputs.shape[2:])
        if size == inputs.shape[2:]:
            break
        smaller = inputs.new_zeros((*inputs.shape[:2], *size))
        with suppress(Exception):  # a model with a classifier for one size, or with too many halvings, refuses it
            model = components.build_model(experiment, train, smaller, precision.dtype)
            with torch.device(_META):
                meta_module(model).train()(meta_batch(precision.place(smaller)))
            if not (grid := Layout.of(experiment.parallel).grids[0]) or fits(size, grid):
                return size
    return None
