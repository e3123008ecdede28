"""Mistakes that lie between keys: each value is valid, but together they cannot run, or one of them does nothing."""

from __future__ import annotations

import math
from collections.abc import Iterator
from operator import attrgetter

from hpcpar.config.data import data_problems
from hpcpar.config.errors import InputError, Problem
from hpcpar.config.experiment import Experiment, Parallel
from hpcpar.config.layout import Layout
from hpcpar.config.pipelines import plan_problems, schedule_problems

MAX_RANKS = 1_000_000


def require_consistent(experiment: Experiment) -> None:
    if problems := [
        *_paths(experiment),
        *data_problems(experiment.data),
        *_layout(experiment),
        *_tiles(experiment.parallel),
        *(list(_batch(experiment)) or schedule_problems(experiment)),
        *plan_problems(experiment),
    ]:
        raise InputError.of(problems)


def _paths(experiment: Experiment) -> Iterator[Problem]:
    if not experiment.workdir.is_dir():
        yield Problem(f"There is no folder {experiment.workdir}.", "workdir")


def _layout(experiment: Experiment) -> Iterator[Problem]:
    parallel = experiment.parallel
    if parallel.dbs and parallel.averaging:
        yield Problem("DBS sums gradients, and averaging does not. Keep dbs or averaging.", "parallel.averaging")
    if Layout.of(parallel).size > MAX_RANKS:
        yield Problem(f"This needs more than {MAX_RANKS:,} ranks. Use fewer replicas, stages or tiles.", "parallel")
    yield from experiment.faults.problems(parallel.replicas, Layout.of(parallel).size)
    if (averaging := parallel.averaging) and parallel.replicas == 1 and (averaging.outer or averaging.reset_momentum):
        yield Problem(
            "One replica has no rounds. Use at least 2, or remove outer and reset_momentum.", "parallel.replicas"
        )
    batch = experiment.train.batch_size
    if parallel.dbs and (most := parallel.dbs.max_share) and most * parallel.replicas < batch:
        yield Problem(
            f"{parallel.replicas} shares of {most} do not add up to a batch of {batch}. "
            f"Use at least {-(-batch // parallel.replicas)}.",
            "parallel.dbs.max_share",
        )
    if parallel.needs_mpi and experiment.train.sync_batchnorm:
        yield Problem(
            "Averaging replicas train alone, so they cannot share statistics at every layer. Remove one of the two.",
            "train.sync_batchnorm",
        )
    if experiment.train.device == "cuda" and experiment.resources.gpus_per_rank == 0:
        yield Problem("train.device is cuda, so a rank needs a GPU. Use 1.", "resources.gpus_per_rank")


def _tiles(parallel: Parallel) -> Iterator[Problem]:
    spatial, stages = parallel.spatial, parallel.pipeline.stages
    grids = spatial.grid if spatial and isinstance(spatial.grid, list) else []
    if (tiled := (spatial and spatial.stages) or len(grids)) > stages:
        yield Problem(
            f"{tiled} stages cannot be tiled in a pipeline of {stages}. "
            f"Use at most {stages}, or raise parallel.pipeline.stages.",
            "parallel.spatial.stages" if spatial and spatial.stages else "parallel.spatial.grid",
        )
    elif grids and len(grids) != tiled:
        yield Problem(
            f"There are {len(grids)} grids for {tiled} tiled stages. Remove this key.", "parallel.spatial.stages"
        )
    whole = [math.prod(grid) == 1 for grid in grids]
    if len(set(map(len, grids))) > 1 or whole != sorted(whole):
        yield Problem(
            "All grids need the same number of axes, and one of a single tile must come last.", "parallel.spatial.grid"
        )
    if parallel.pipeline.local_replicas > 1:
        layout = Layout.of(parallel)
        if not layout.grids[0] or layout.grids[-1]:
            yield Problem(
                "Local replicas share the work of the untiled stages that follow tiled ones, and this layout has none. "
                "Set parallel.spatial.stages below parallel.pipeline.stages, or use parallel.replicas.",
                "parallel.pipeline.local_replicas",
            )


def _batch(experiment: Experiment) -> Iterator[Problem]:
    parallel, batch = experiment.parallel, experiment.train.batch_size
    replicas, microbatches = parallel.replicas, min(experiment.microbatch_counts, default=1)
    passes, local = experiment.train.accumulate, parallel.pipeline.local_replicas
    parts = replicas * passes * microbatches
    nearest = max(batch // parts, 1) * parts
    if batch < replicas:
        yield Problem(
            f"A batch of {batch} cannot give each of {replicas} replicas a sample. "
            f"Use at most {batch}, or set train.batch_size to {nearest}.",
            "parallel.replicas",
        )
    elif batch % replicas and parallel.averaging:
        yield Problem(
            f"Averaging gives each replica an equal part, but {batch} samples do not divide among {replicas}. "
            f"Set train.batch_size to {nearest}.",
            "parallel.replicas",
        )
    elif batch % (replicas * passes) and passes > 1:
        yield Problem(
            f"{batch} samples over {replicas} replica{'s' * (replicas > 1)} do not divide into {passes} passes. "
            f"Set train.batch_size to {nearest}.",
            "train.accumulate",
        )
    elif batch % parts and microbatches > 1:
        over = f"{replicas} replica{'s' * (replicas > 1)}{f' and {passes} passes' * (passes > 1)}"
        fitting = [count for count in range(1, min(batch, 4096) + 1) if batch % (replicas * passes * count) == 0] or [1]
        around = [n for n in fitting if n < microbatches][-1:] + [n for n in fitting if n > microbatches][:1]
        yield Problem(
            f"{batch} samples over {over} do not divide into {microbatches} "
            f"micro-batches. Use {' or '.join(map(str, around))}, or set train.batch_size to {nearest}.",
            "parallel.pipeline.microbatches",
        )
    elif batch // parts < local:
        yield Problem(
            f"A micro-batch of {batch // parts} cannot give each of {local} local replicas a sample. "
            f"Use fewer micro-batches, or set train.batch_size to {parts * local}.",
            "parallel.pipeline.local_replicas",
        )


def idle_settings(experiment: Experiment) -> list[Problem]:
    """Warnings for settings that can have no effect, wherever and however the experiment is run.

    A key at its default is never named, since a run's resolved file spells out every default.
    """
    return [
        Problem(f"This has no effect, since {reason}. Remove it{f', or {other}' if other else ''}.", key)
        for keys, reason, other in _idle(experiment)
        for key in keys
        if _differs_from_default(experiment, key)
    ]


def _differs_from_default(experiment: Experiment, key: str) -> bool:
    parent, _, name = key.rpartition(".")
    section = attrgetter(parent)(experiment)
    return bool(getattr(section, name) != type(section).model_fields[name].get_default(call_default_factory=True))


def _idle(experiment: Experiment) -> Iterator[tuple[list[str], str, str]]:
    """Keys, why they do nothing, and what would change that."""
    parallel, pipeline, train, data = (
        experiment.parallel,
        experiment.parallel.pipeline,
        experiment.train,
        experiment.data,
    )
    if parallel.replicas == 1:
        keys = ["parallel.dbs", "parallel.averaging", *["train.sync_batchnorm"] * (pipeline.local_replicas == 1)]
        yield keys, "there is one replica", "raise parallel.replicas"
    elif parallel.dbs and (parallel.dbs.max_share or 0) >= train.batch_size:
        yield ["parallel.dbs.max_share"], f"the whole batch is {train.batch_size} samples", "lower it"
    elif parallel.averaging and experiment.optimizer.name == "sgd" and not experiment.optimizer.args.get("momentum"):
        yield ["parallel.averaging.reset_momentum"], "SGD has no momentum", "set optimizer.args.momentum"
    if not any(Layout.of(parallel).grids):
        yield ["parallel.spatial"], "the grid has one tile", "use a grid such as 2x2"
    if pipeline.stages == 1:
        names = ["schedule", "split", "fixed_shapes", "speeds", "bandwidth"]
        names += ["microbatches"] * (pipeline.microbatches == "auto")
        yield [f"parallel.pipeline.{name}" for name in names], "there is one stage", "raise parallel.pipeline.stages"
    if train.device == "cpu" or experiment.resources.gpus_per_rank == 0:
        yield ["train.tf32"], "the job runs on CPU", ""
    elif train.precision == "fp64":
        yield ["train.tf32"], "train.precision is fp64", ""
    if data.name == "synthetic":
        yield ["data.root"], "synthetic data is generated", "change data.name"
    if data.train and not (data.val or data.test):
        yield ["data.eval_limit"], "there is nothing to validate or test on", "add data.val"
    for name, keys in (("checkpoint", ["every", "keep"]), ("snapshot", ["max_size", "exclude"])):
        if not getattr(experiment, name).enabled:
            yield [f"{name}.{key}" for key in keys], f"{name}.enabled is false", ""
    if (stalls := experiment.faults.stalls) and not (stalls.probability and stalls.seconds[-1]):
        yield ["faults.stalls"], "its probability or its seconds are 0", ""
    if (stragglers := experiment.faults.stragglers) and not (stragglers.probability and stragglers.seconds[-1]):
        yield ["faults.stragglers"], "its probability or its seconds are 0", ""
