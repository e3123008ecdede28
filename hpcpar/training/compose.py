"""Joins tiles, stages and replicas into one rank's `Trainer`. No other module knows of all three."""

from __future__ import annotations

import pickle
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

import hpcpar.parallel.spatial.rules  # noqa: F401
from hpcpar.config.errors import InputError
from hpcpar.config.experiment import Experiment
from hpcpar.config.layout import Layout, Role
from hpcpar.data.loader import Loader, Reader
from hpcpar.data.order import derive_seed
from hpcpar.data.own import seed_everything
from hpcpar.data.splits import Split
from hpcpar.parallel.pipeline.boundary import Boundary, Side
from hpcpar.parallel.pipeline.executor import PipelinedStep
from hpcpar.parallel.pipeline.schedules import SCHEDULES
from hpcpar.parallel.replicas.averaging import Averaging
from hpcpar.parallel.replicas.dbs import DynamicShares
from hpcpar.parallel.replicas.shares import FilledShares, Shares
from hpcpar.parallel.replicas.sync import GradientSum, Sync
from hpcpar.parallel.spatial.tensor import Tiling, explaining
from hpcpar.parallel.step import PlainStep, Step
from hpcpar.runtime.group import Group
from hpcpar.runtime.mail import Mail
from hpcpar.runtime.world import World
from hpcpar.training import components, tuning
from hpcpar.training.feed import Feed
from hpcpar.training.loop import Trainer
from hpcpar.training.objective import Objective
from hpcpar.training.precision import LossScale, Precision
from hpcpar.training.reporting import Reporter, Send
from hpcpar.training.stages import Division, Holding


def compose(experiment: Experiment, world: World, send: Send) -> Trainer:
    layout, device = Layout.of(experiment.parallel), world.device
    role = layout.role(world.rank)
    first, last = role.stage == 0, role.stage == layout.stages - 1
    precision = Precision(experiment.train.precision, device)

    splits = components.open_data(experiment)
    _require_same_data(splits, layout, world)
    inputs, targets = components.first_sample(splits["train"])
    model = components.build_model(experiment, splits["train"], inputs, precision.dtype)
    division = Division(model, experiment.parallel.pipeline)
    decided = _decide(experiment, division, layout, inputs, precision) if world.rank == 0 else None
    cuts, channels_last = world.gather(decided)[0]

    holding = Holding(model, division.owners(cuts), role.stage)
    model.to(device, memory_format=torch.channels_last if channels_last else torch.preserve_format)  # type: ignore[call-overload]
    groups = _Groups(experiment, layout, world)
    groups.copies.broadcast(
        [*holding.parameters(), *holding.buffers()]
    )  # processors may round an initialiser differently
    tiling = _tiling(experiment, layout, role, groups.tiles, device)
    stage_forward = division.forward(cuts, role.stage, device)

    def forward(*values: Any) -> Any:
        with precision.autocast(), explaining(model):
            return stage_forward(*values)

    shares = _shares(experiment, world)
    reader = Reader(partial(components.open_data, experiment), splits, inputs=first, targets=last)
    feed = Feed(
        experiment,
        {name: len(split) for name, split in splits.items()},
        Loader(reader, experiment.data.workers, pin_memory=device.type == "cuda"),
        shares,
        role.replica,
        partial(place_inputs, precision=precision, tiling=tiling, channels_last=channels_last),
        precision.place,
        world.clock,
    )
    criterion = components.build_criterion(experiment.loss)
    trainer = Trainer(
        epochs=experiment.train.epochs,
        holding=holding,
        feed=feed,
        step=_step(experiment, layout, world, forward, tiling),
        sync=_sync(experiment, layout, world, holding, groups),
        shares=shares,
        objective=Objective(criterion, precision, targets, labels_may_be_ignored=not experiment.data.name),
        optimizer=components.build_optimizer(
            experiment.optimizer, holding.parameters(), tuning.can_fuse_optimizer(model)
        ),
        loss_scale=LossScale(experiment.train.precision == "fp16", groups.stepping, device),
        scoring=groups.summing if last else None,
        tiles=groups.tiles.size,
        steps_alone=experiment.parallel.needs_mpi,
        reporter=Reporter(send, world, layout),
    )
    trainer.reporter.describe(experiment, cuts, channels_last, feed.steps("train"))
    # The tiles of a stage share a seed: what they all compute, such as a classifier's dropout, must agree.
    seed = derive_seed("training", experiment.seed, role.replica, role.stage)
    torch.manual_seed(seed)
    seed_everything(seed)
    return trainer


def place_inputs(inputs: Any, precision: Precision, tiling: Tiling | None, channels_last: bool) -> Any:
    """A micro-batch as the first stage takes it. Only this rank's tile goes to the device."""
    if inputs is None:
        return None
    if tiling:
        axes = len(tiling.grid)
        if not isinstance(inputs, torch.Tensor) or inputs.ndim != axes + 2:
            message = (
                f"A grid of {axes} axes needs samples that are one tensor, of channels and {axes} more dimensions."
            )
            raise InputError(message, "parallel.spatial.grid")
        if any(length < parts for length, parts in zip(inputs.shape[2:], tiling.grid, strict=True)):
            message = (
                f"Images of {'x'.join(map(str, inputs.shape[2:]))} pixels are smaller than the grid. Use fewer tiles."
            )
            raise InputError(message, "parallel.spatial.grid")
        inputs = tiling.scatter(inputs, range(-axes, 0))
    inputs = precision.place(inputs)
    if isinstance(inputs, torch.Tensor):
        last = channels_last and inputs.ndim == 4
        return inputs.contiguous(memory_format=torch.channels_last if last else torch.contiguous_format)
    return inputs


class _Groups:
    """The groups that this rank belongs to."""

    def __init__(self, experiment: Experiment, layout: Layout, world: World) -> None:
        replicas, stages = range(layout.replicas), range(layout.stages)
        # The replicas that take each optimiser step together: all of them, or with averaging, each alone.
        teams = [[replica] for replica in replicas] if experiment.parallel.averaging else [list(replicas)]

        def ranks(team: Any, stage: int) -> list[int]:
            return [rank for replica in team for rank in layout.stage_ranks(replica, stage)]

        self.tiles = world.split(layout.stage_ranks(replica, stage) for replica in replicas for stage in stages)
        self.copies = world.split(ranks(replicas, stage) for stage in stages)
        self.summing = world.split(ranks(team, stage) for team in teams for stage in stages)
        self.stepping = world.split([rank for stage in stages for rank in ranks(team, stage)] for team in teams)


def _decide(
    experiment: Experiment, division: Division, layout: Layout, example: Any, precision: Precision
) -> tuple[list[str], bool]:
    """The choices that all ranks must make alike: the cuts, and whether images are stored channels-last."""
    example = Precision(experiment.train.precision, torch.device("meta")).place(example)
    channels_last = experiment.train.channels_last
    if channels_last is None:
        channels_last = tuning.suits_channels_last(division.model, example, precision)
    return division.choose_cuts(layout, example), channels_last


def _tiling(experiment: Experiment, layout: Layout, role: Role, tiles: Group, device: torch.device) -> Tiling | None:
    if not layout.grids[role.stage]:
        return None
    generator = torch.Generator(device).manual_seed(derive_seed("tile", experiment.seed, role))
    return Tiling(tiles, layout.grids[role.stage], generator)


def _step(
    experiment: Experiment, layout: Layout, world: World, forward: Callable[..., Any], tiling: Tiling | None
) -> Step:
    if layout.stages == 1:
        return PlainStep(forward, world.clock)
    role, mail = layout.role(world.rank), Mail(world.everyone)
    sides = [Side(layout.stage_ranks(role.replica, stage), grid) for stage, grid in enumerate(layout.grids)]
    before, after = (
        Boundary(sides[stage], sides[stage + 1], world.rank, tiling, mail, world.device)
        if 0 <= stage < layout.stages - 1
        else None
        for stage in (role.stage - 1, role.stage)
    )
    group = world.split(map(layout.replica_ranks, range(layout.replicas)))
    schedule = SCHEDULES[experiment.parallel.pipeline.schedule]
    return PipelinedStep(forward, role.stage, layout.stages, schedule, before, after, group, mail)


def _sync(experiment: Experiment, layout: Layout, world: World, holding: Holding, groups: _Groups) -> Sync:
    summing = GradientSum(holding.parameters(), holding.buffers, groups.summing)
    averaging = experiment.parallel.averaging
    if averaging is None or world.mpi is None:
        return summing
    twins: Any = world.mpi.Split(world.rank % layout.replica_size, world.rank)
    return Averaging(holding.parameters(), holding.buffers, averaging.every, summing, twins, world.clock)


def _shares(experiment: Experiment, world: World) -> Shares:
    parallel, batch = experiment.parallel, experiment.train.batch_size
    if parallel.dbs:
        return DynamicShares(batch, parallel.replicas, parallel.dbs.every, world.everyone)
    return Shares(batch, parallel.replicas) if parallel.averaging else FilledShares(batch, parallel.replicas)


def _require_same_data(splits: dict[str, Split], layout: Layout, world: World) -> None:
    """Each rank reads for itself, so tiles of different images, or another image's label, would go unnoticed."""
    if layout.size == 1:
        return
    for name, split in splits.items():
        digest = 0
        if layout.replica_size > 1:
            for position in {0, len(split) // 2, len(split) - 1}:
                for leaf in tree_leaves(split.read(np.array([position]), epoch=0)):
                    content = (
                        leaf.contiguous().view(torch.uint8).numpy().data
                        if torch.is_tensor(leaf)
                        else pickle.dumps(leaf)
                    )
                    digest = zlib.crc32(content, digest)
        lengths, digests = zip(*world.gather((len(split), digest)), strict=True)
        if (
            len(set(lengths)) > 1
            or digests[world.rank] != digests[layout.replica_ranks(layout.role(world.rank).replica)[0]]
        ):
            raise InputError(
                "The ranks do not read the same samples. Make the dataset the same in every process: sort its list of "
                "files, and draw random numbers from torch, numpy.random or random, which are seeded for each sample.",
                f"data.{name}",
            )
