"""Joins tiles, stages and replicas into one rank's `Trainer`. No other module knows of all three."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import hpcpar.parallel.spatial.rules  # noqa: F401
from hpcpar.config.experiment import Experiment
from hpcpar.config.layout import Layout, Role
from hpcpar.data.loader import Loader, Reader
from hpcpar.data.order import derive_seed
from hpcpar.data.own import seed_everything
from hpcpar.parallel.pipeline.boundary import Boundary, Side
from hpcpar.parallel.pipeline.executor import PipelinedStep, Seat
from hpcpar.parallel.pipeline.gems import Relay
from hpcpar.parallel.pipeline.schedules import SCHEDULES
from hpcpar.parallel.replicas.averaging import Averaging
from hpcpar.parallel.replicas.dbs import DynamicShares
from hpcpar.parallel.replicas.shares import FilledShares, Shares
from hpcpar.parallel.replicas.sync import GradientSum, StageSum, Sync
from hpcpar.parallel.spatial.tensor import Tiling, explaining
from hpcpar.parallel.step import PlainStep, Step
from hpcpar.runtime.mail import Mail
from hpcpar.runtime.world import World
from hpcpar.training import components, tuning
from hpcpar.training.agreement import require_same_data
from hpcpar.training.feed import Feed, Intake
from hpcpar.training.loop import Trainer
from hpcpar.training.objective import Objective
from hpcpar.training.precision import LossScale, Precision
from hpcpar.training.reporting import Reporter, Send
from hpcpar.training.stages import Division, Holding


def compose(experiment: Experiment, world: World, send: Send) -> Trainer:
    return _Composer(experiment, world).trainer(send)


class _Composer:
    """Every rank goes through the same steps in the same order, since making a group involves them all."""

    def __init__(self, experiment: Experiment, world: World) -> None:
        self.experiment = experiment
        self.world = world
        self.layout = Layout.of(experiment.parallel)
        self.roles = self.layout.roles(world.rank)
        self.precision = Precision(experiment.train.precision, world.device)
        replicas = range(self.layout.replicas)
        # The replicas that take each optimiser step together: all of them, or with averaging, each alone.
        self.teams = [[replica] for replica in replicas] if experiment.parallel.averaging else [list(replicas)]

    def trainer(self, send: Send) -> Trainer:
        experiment, layout, world, precision = self.experiment, self.layout, self.world, self.precision
        splits = components.open_data(experiment)
        require_same_data(splits, layout, world)
        inputs, targets = splits["train"].example()
        model = components.build_model(experiment, splits["train"], inputs, precision.dtype)
        division = Division(model, experiment.parallel.pipeline)
        cuts, channels_last = world.gather(self._decide(division, inputs) if world.rank == 0 else None)[0]
        holding = self._holding(division, cuts, channels_last)

        tilings, shares = [self._tiling(role) for role in self.roles], self._shares()
        intakes = [Intake(layout, role, tilings[role.copy], precision, channels_last) for role in self.roles]
        reads = any(role.stage in (0, layout.stages - 1) for role in self.roles)
        reader = Reader(partial(components.open_data, experiment), splits)
        loader = Loader(reader, experiment.data.workers if reads else 0, pin_memory=world.device.type == "cuda")
        feed = Feed(
            experiment, {name: len(split) for name, split in splits.items()}, loader, shares, intakes, world.clock
        )

        team = world.split([rank for replica in team for rank in layout.replica_ranks(replica)] for team in self.teams)
        criterion, trusted_labels = (
            components.build_criterion(experiment.loss),
            experiment.data.name not in (None, "hdf5"),
        )
        trainer = Trainer(
            epochs=experiment.train.epochs,
            holding=holding,
            feed=feed,
            step=self._step([self._forward(division, cuts, role) for role in self.roles], tilings, holding),
            sync=self._sync(holding),
            shares=shares,
            objective=Objective(criterion, precision, targets, trusted_labels, math.prod(layout.grids[-1])),
            optimizer=components.build_optimizer(
                experiment.optimizer, holding.parameters(), tuning.can_fuse_optimizer(model)
            ),
            loss_scale=LossScale(experiment.train.precision == "fp16", team, world.device),
            team=team,
            steps_alone=experiment.parallel.needs_mpi,
            reporter=Reporter(send, world, layout),
        )
        trainer.reporter.describe(experiment, cuts, channels_last, feed.steps("train"))
        self._seed(self.roles[0])
        return trainer

    def _decide(self, division: Division, example: Any) -> tuple[list[str], bool]:
        """The choices that all ranks must make alike: the cuts, and whether images are stored channels-last."""
        train, parallel = self.experiment.train, self.experiment.parallel
        example = Precision(train.precision, torch.device("meta")).place(example)
        channels_last = train.channels_last
        if channels_last is None:
            parts = parallel.replicas * parallel.pipeline.microbatches * train.accumulate * self.layout.widths[0]
            channels_last = tuning.suits_channels_last(
                division.model, example, train.batch_size / parts, self.precision
            )
        return division.choose_cuts(self.layout, example), channels_last

    def _holding(self, division: Division, cuts: list[str], channels_last: bool) -> Holding:
        holding = Holding(division.model, division.owners(cuts), {role.stage for role in self.roles})
        holding.move(self.world.device, channels_last)
        for stage in range(self.layout.stages):
            # Processors of different makes may round an initialiser differently.
            self.world.split([self.layout.holders(stage)]).broadcast(
                [*holding.parameters(stage), *holding.buffers(stage)]
            )
        return holding

    def _tiling(self, role: Role) -> Tiling | None:
        layout, spatial = self.layout, self.experiment.parallel.spatial
        tiled = [stage for stage, grid in enumerate(layout.grids) if grid]
        group = self.world.split(
            layout.stage_ranks(at, stage, role.copy) for at in range(layout.replicas) for stage in tiled
        )
        if spatial is None or role.stage not in tiled:
            return None
        return Tiling(group, layout.grids[role.stage], spatial.fuse)

    def _forward(self, division: Division, cuts: list[str], role: Role) -> Callable[..., Any]:
        stage, calls = division.forward(cuts, role.stage, self.world.device), itertools.count()

        def forward(*values: Any) -> Any:
            if self.layout.copies > 1:  # a rank's tile mates differ from one copy to the other
                self._seed(role, next(calls))
            with self.precision.autocast(), explaining(division.model):
                return stage(*values)

        return forward

    def _seed(self, role: Role, call: int = 0) -> None:
        """The tiles of a stage share a seed: what they all compute, such as a classifier's dropout, must agree."""
        seed = derive_seed(
            "training", self.experiment.seed, role.replica, role.stage, role.local_replica, role.copy, call
        )
        seed_everything(seed)
        if self.world.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _step(self, forwards: list[Callable[..., Any]], tilings: list[Tiling | None], holding: Holding) -> Step:
        layout, world = self.layout, self.world
        if layout.stages == 1:
            return PlainStep(forwards[0], world.clock)
        mail, seats = Mail(world.everyone), []
        for role, forward, tiling in zip(self.roles, forwards, tilings, strict=True):
            relay = None
            if layout.copies > 1:
                ours, theirs = (
                    layout.stage_ranks(role.replica, role.stage, copy) for copy in (role.copy, 1 - role.copy)
                )
                relay = Relay(partial(holding.buffers, role.stage), ours, theirs, world.rank, mail)
            before, after = (self._boundary(role, stage, tiling, mail) for stage in (role.stage - 1, role.stage))
            seats.append(Seat(forward, before, after, relay))
        schedule = partial(SCHEDULES[self.experiment.parallel.pipeline.schedule], self.roles[0].stage, layout.stages)
        return PipelinedStep(seats, schedule, world.split(map(layout.replica_ranks, range(layout.replicas))), mail)

    def _boundary(self, role: Role, stage: int, tiling: Tiling | None, mail: Mail) -> Boundary | None:
        """The one after `stage`, as this rank sees it."""
        layout = self.layout
        if not 0 <= stage < layout.stages - 1:
            return None
        sides = [Side(layout.stage_ranks(role.replica, at, role.copy), layout.grids[at]) for at in (stage, stage + 1)]
        if not layout.grids[stage]:  # from here on, each local replica has a pipeline to itself
            sides = [Side([side.ranks[role.local_replica]], ()) for side in sides]
        return Boundary(sides[0], sides[1], self.world.rank, tiling, mail, self.world.device)

    def _sync(self, holding: Holding) -> Sync:
        layout, world = self.layout, self.world
        groups = [world.split(layout.holders(stage, team) for team in self.teams) for stage in range(layout.stages)]
        summing = GradientSum(
            [
                StageSum(holding.parameters(stage), partial(holding.buffers, stage), group)
                for stage, group in enumerate(groups)
                if group.size > 1
            ]
        )
        averaging = self.experiment.parallel.averaging
        if averaging is None or world.mpi is None:
            return summing
        twins: Any = world.mpi.Split(world.rank % layout.replica_size, world.rank)
        return Averaging(holding.parameters(), holding.buffers, averaging.every, summing, twins, world.clock)

    def _shares(self) -> Shares:
        parallel, batch = self.experiment.parallel, self.experiment.train.batch_size
        if parallel.dbs:
            return DynamicShares(batch, parallel.replicas, parallel.dbs.every, self.world.everyone)
        return Shares(batch, parallel.replicas) if parallel.averaging else FilledShares(batch, parallel.replicas)
