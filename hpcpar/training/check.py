"""The check before submission. It builds all that the ranks would, and runs a tiled layout on the meta device."""

from __future__ import annotations

import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from hpcpar.config.errors import InputError
from hpcpar.config.experiment import Experiment
from hpcpar.config.layout import Layout
from hpcpar.data.splits import Split
from hpcpar.parallel.spatial.halo import gather
from hpcpar.parallel.spatial.tensor import Tiling, explaining
from hpcpar.runtime.clock import Clock
from hpcpar.runtime.group import Group
from hpcpar.runtime.meta import meta_batch, meta_module
from hpcpar.training import components
from hpcpar.training.compose import place_inputs
from hpcpar.training.precision import Precision
from hpcpar.training.stages import Division

_META = torch.device("meta")
_SMALL_SIDES = (128, 256, 512)  # tried in turn for a dry run


class CrashError(Exception):
    """The user's own code raised; the argument is the key that names it."""


@contextmanager
def _building(key: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise CrashError(key) from error


def check(experiment: Experiment, shrink: bool = False) -> tuple[int, ...] | None:
    """Raise what is wrong. With `shrink`, return a smaller image size that the model accepts, if there is one."""
    precision = Precision(experiment.train.precision, _META)
    with _building("data"):
        splits = components.open_data(experiment)
        examples = {name: components.first_sample(split) for name, split in splits.items()}
    inputs = examples["train"][0]
    with _building("model"):
        model = components.build_model(experiment, splits["train"], inputs, precision.dtype)
    with _building("loss"):
        components.build_criterion(experiment.loss)
    with _building("optimizer"):
        components.build_optimizer(experiment.optimizer, list(model.parameters()), fusable=False)
    _check_layout(experiment, model, precision.place(inputs), precision)
    return _small_size(experiment, splits["train"], inputs, precision) if shrink else None


def _check_layout(experiment: Experiment, model: nn.Module, inputs: Any, precision: Precision) -> None:
    layout, division = Layout.of(experiment.parallel), Division(model, experiment.parallel.pipeline)
    cuts = division.choose_cuts(layout, inputs)
    division.owners(cuts)
    tilings = [Tiling(Group(layout.stage_ranks(0, 0), 0, None, Clock(_META)), grid) for grid in layout.grids if grid]
    if not tilings:
        return
    try:
        copy = meta_module(model)
        stages = [Division(copy, experiment.parallel.pipeline).forward(cuts, at, _META) for at in range(len(tilings))]
        for training in (True, False):
            copy.train(training)
            values = (place_inputs(meta_batch(inputs), precision, tilings[0], channels_last=False),)
            with torch.device(_META), explaining(copy):
                for stage in stages:
                    values = stage(*values)
                tree_map_only(torch.Tensor, gather, values)
    except InputError:
        raise
    except Exception:  # not every model can run without values; the ranks will find whatever is wrong with it
        traceback.print_exc()


def _small_size(experiment: Experiment, train: Split, inputs: Any, precision: Precision) -> tuple[int, ...] | None:
    if not (isinstance(inputs, torch.Tensor) and inputs.ndim == 4 and inputs.is_floating_point()):
        return None
    for side in _SMALL_SIDES:
        size = tuple(min(side, length) for length in inputs.shape[2:])
        if size == inputs.shape[2:]:
            break
        smaller = inputs.new_zeros((*inputs.shape[:2], *size))
        with suppress(Exception):  # a model with a classifier for one size, or with too many halvings, refuses it
            model = components.build_model(experiment, train, smaller, precision.dtype)
            with torch.device(_META):
                meta_module(model).train()(meta_batch(precision.place(smaller)))
            _check_layout(experiment, model, precision.place(smaller), precision)
            return size
    return None
