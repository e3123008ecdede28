"""The experiment file: what to train, and how to split it. docs/experiments.md describes every key."""

from __future__ import annotations

import os
from collections.abc import Iterable
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, PlainSerializer, PlainValidator, WithJsonSchema

from hpcpar.config import datasets
from hpcpar.config.component import Component
from hpcpar.config.data import Data
from hpcpar.config.errors import shown
from hpcpar.config.faults import Faults
from hpcpar.config.misspellings import FOREIGN_KEYS
from hpcpar.config.reader import Document, read_document
from hpcpar.config.scalars import interpret
from hpcpar.config.schedules import SCHEDULES
from hpcpar.config.schema import Section, described, validate
from hpcpar.config.values import (
    Bytes,
    Count,
    CountOrAuto,
    Duration,
    Every,
    EveryOrTime,
    GpuShare,
    Grids,
    Hours,
    Line,
    Location,
    Moments,
    Whole,
    any_case,
    one_of,
    one_or_more,
)

Stages = Annotated[Count, Field(le=10_000)]


class Model(Component):
    built_in = None


class Loss(Component):
    built_in = ("cross_entropy", "mse", "nll")

    name: str = described("cross_entropy, mse, nll, or your own as module:factory.", "cross_entropy")


class LrSchedule(Component):
    built_in = ("one_cycle", "cosine", "step")

    unit: Annotated[str, one_of("step", "epoch")] | None = described(
        "Whether a schedule of your own is stepped after each step or each epoch.", None
    )


class Optimizer(Component):
    built_in = ("sgd", "adam", "adamw")

    name: str = described("sgd, adam, adamw, or your own as module:factory.", "sgd")
    lr: Annotated[float, Field(ge=0)] | None = described(
        "The learning rate: by default 0.01 for sgd, else the optimiser's own.", None
    )
    lr_schedule: LrSchedule | None = described("one_cycle, cosine, step, or your own as module:factory.", None)


class Profile(Section):
    start: Whole = described("The first step to record.", 5)
    steps: Count = described("How many steps to record.", 3)


class Train(Section):
    epochs: Annotated[Count, Field(le=10**7)] = described("Passes over the training data.")
    batch_size: Annotated[Count, Field(le=10**9)] = described("The global batch, in every layout.")
    accumulate: Count = described("Passes that each batch is taken in.", 1)
    precision: Annotated[str, one_of("fp32", "bf16", "fp16", "fp64")] = described(
        "bf16 and fp16 are mixed precision with fp32 weights.", "fp32"
    )
    device: Annotated[str, one_of("auto", "cpu", "cuda")] = described(
        "auto uses GPUs if the job has any; cuda (also for ROCm) insists on them.", "auto"
    )
    channels_last: bool | None = described(
        "Store images with their channels last. By default it is chosen for you.", None
    )
    recompute: bool = described("Keep fewer activations, and compute them again.", False)
    sync_batchnorm: bool = described("Take BatchNorm's statistics over all replicas.", False)
    clip_grad_norm: Annotated[float, Field(gt=0)] | None = described(
        "The most that the whole model's gradient may measure.", None
    )
    grad_distance: bool = described("Record how far each gradient is from the one before.", False)
    deterministic: bool = described("Ask for algorithms that give the same bits each time.", False)
    tf32: bool | None = described("Let a GPU multiply fp32 numbers in TensorFloat-32.", None)
    compile: bool = described("Compile the model with torch.compile.", False)
    profile: Profile | None = described("Record a trace of a few steps with torch's profiler.", None)


class Spatial(Section):
    grid: Grids = described("Rows x columns of tiles, as 2x2, or 2x2x1 for volumes; or one for each tiled stage.")
    stages: Stages | None = described("How many leading stages are tiled. By default, all.", None)
    fuse: Annotated[Count, Field(le=64)] = described("Layers that one exchange of halos serves.", 1)


def _split(value: Any) -> Any:
    if isinstance(value, str) and value.lower() in ("auto", "even"):
        return value.lower()
    if isinstance(value, list) and value:
        counts = interpret(value)
        if all(type(count) is int and count > 0 for count in counts):
            return counts
        if all(isinstance(name, str) for name in value) and not all(type(count) is int for count in counts):
            return [str(name) for name in value]
    raise ValueError(
        f"Expected auto, even, or a list of layer counts or of the modules that begin stages, but got {shown(value)}."
    )


Split = Annotated[
    Literal["auto", "even"] | list[int] | list[str],
    PlainValidator(_split),
    PlainSerializer(lambda split: split),
    WithJsonSchema(
        {"type": ["string", "array"], "pattern": f"^({any_case('auto', 'even')})$", "examples": ["auto", "even"]}
    ),
]
Positive = Annotated[float, Field(gt=0)]


class Pipeline(Section):
    stages: Stages = described("Positions in the pipeline.", 1)
    microbatches: CountOrAuto = described("Parts of each replica's share of the batch, or auto.", 1)
    schedule: Annotated[str, one_of(*SCHEDULES)] = described("The order of forward and backward passes.", "1f1b")
    local_replicas: Count = described("Ranks of each untiled stage after the tiled ones.", 1)
    split: Split = described("auto (measured), even, layer counts, or the modules that begin stages.", "auto")
    fixed_shapes: bool | None = described("Whether tensors keep their shapes. By default it is found out.", None)
    speeds: list[Positive] | None = described(
        "The relative speed of each rank of a replica. By default, measured.", None
    )
    bandwidth: list[list[Annotated[float, Field(ge=0)]]] | None = described(
        "GB/s between each pair of a replica's ranks. By default, measured.", None
    )

    @property
    def chunks(self) -> int:
        return self.stages * (1 if SCHEDULES[self.schedule].shape == "single" else 2)


class Dbs(Section):
    every: Every = described("Steps between looks at the replicas' times, or epoch.", 5)
    max_share: Count | None = described("The most samples that a replica's memory holds.", None)
    weights: Annotated[str, one_of("samples", "equal")] = described(
        "equal weighs each replica's mean gradient alike, and is not exact.", "samples"
    )


class Outer(Section):
    lr: Positive = described("The learning rate of the step on the average.", 0.7)
    momentum: Annotated[float, Field(ge=0, lt=1)] = described("The momentum of the step on the average.", 0.9)
    nesterov: bool = described("Use Nesterov's momentum.", True)


class Averaging(Section):
    every: EveryOrTime = described("The length of a round: epoch, a number of steps, or a time such as 30s.", "epoch")
    warmup: Whole = described("Steps at the start in which the replicas sum their gradients.", 0)
    outer: Outer | None = described("Take the way from a round's start to the average for a gradient.", None)
    reset_momentum: bool = described("Start each round with a fresh optimiser state.", False)


class Parallel(Section):
    replicas: Count = described("Copies of the model that share each batch.", 1)
    spatial: Spatial | None = described("Split each image into tiles, one for each rank.", None)
    pipeline: Pipeline = described("Split the model's layers into stages.", factory=Pipeline)
    dbs: Dbs | None = described("Dynamic batch sizes: faster replicas take more of each batch.", None)
    averaging: Averaging | None = described("Replicas train alone, and average their weights over MPI.", None)

    @property
    def needs_mpi(self) -> bool:
        return self.averaging is not None and self.replicas > 1


class Checkpoint(Section):
    enabled: bool = described("Without checkpoints, a job is not requeued.", True)
    every: EveryOrTime = described("A time, a number of steps, or epoch.", timedelta(minutes=30))
    keep: Count = described("So many of the newest are kept.", 3)
    best: bool = described("Also keep the epoch with the least validation loss.", True)


class Resources(Section):
    time: Duration = described(
        "Of one job: 12h, 1h30m, or any of Slurm's forms. A bare number is minutes.", timedelta(hours=1)
    )
    budget: Hours | None = described("The time that all attempts together may take. A bare number is hours.", None)
    retries: Whole = described("Restarts in a row that may end without a new checkpoint.", 3)
    watchdog: Moments | None = described(
        "How long a rank may be frozen, or all ranks stuck. A bare number is seconds.", None
    )
    gpus_per_rank: GpuShare | None = described(
        "1 where the site has GPUs; 0 for none; 1/2, 1/3, ... for ranks that share one.", None
    )
    gpu_map: Annotated[list[Whole], Field(min_length=1, max_length=1024)] | None = described(
        "In place of gpus_per_rank: for each rank of a node, its GPU.", None
    )
    cpus_per_rank: Count | None = described("By default, a rank's fair part of a node's cores.", None)


class Snapshot(Section):
    enabled: bool = described("Copy your code at submit, so that later edits do not reach the job.", True)
    max_size: Bytes = described("The most that the copy may hold.", 100 * 2**20)
    exclude: Annotated[list[Line], one_or_more] = described("Patterns of files to leave out.", factory=list)


class Experiment(Section):
    other_keys = ("sweep",)
    foreign_keys = FOREIGN_KEYS

    name: Line = described("Any one line of text.")
    seed: Annotated[Whole, Field(lt=2**63)] = described(
        "Fixes the initial weights, the order of samples and all other randomness.", 0
    )
    workdir: Location = described(
        "Where relative paths and modules are looked for. By default, this file's folder.", Path()
    )
    model: Model = described("A built-in model, a torchvision classifier, or your own as module:factory.")
    init_from: Location | None = described(
        "Weights to start from: a state_dict's file, a completed run, or a checkpoint.", None
    )
    data: Data = described("A built-in source, or your own datasets.")
    loss: Loss = described("What training minimises.", factory=Loss)
    metrics: dict[Line, Component] = described("Your own metrics by name, each as module:factory.", factory=dict)
    optimizer: Optimizer = described("The optimiser and its learning rate.", factory=Optimizer)
    train: Train = described("How long, in what batches, and in what precision.")
    parallel: Parallel = described("How to split the work. Every part is optional, and they compose.", factory=Parallel)
    faults: Faults = described("For studies: slow replicas down on purpose.", factory=Faults)
    checkpoint: Checkpoint = described("When to save, and what to keep.", factory=Checkpoint)
    snapshot: Snapshot = described("The copy of your code that the job runs.", factory=Snapshot)
    resources: Resources = described("The time, GPUs and cores to ask for.", factory=Resources)

    @property
    def microbatch_counts(self) -> list[int]:
        """The number of micro-batches; or, for `auto`, each that the batch and the schedule allow, from the least."""
        pipeline = self.parallel.pipeline
        if pipeline.microbatches != "auto":
            return [pipeline.microbatches]
        batch, parts = self.train.batch_size, self.parallel.replicas * self.train.accumulate
        most = 1 if pipeline.stages == 1 else min(batch // (parts * pipeline.local_replicas), 4096)
        return [
            count
            for count in range(1, most + 1)
            if (count == 1 or batch % (parts * count) == 0)
            and SCHEDULES[pipeline.schedule].takes(count, pipeline.stages)
        ]

    @property
    def microbatches(self) -> int:
        return self.microbatch_counts[0]

    def changed(self, changes: dict[str, Any]) -> Experiment:
        """A copy with other values at some dotted keys."""
        data = self.model_dump(exclude_none=True)
        for key, value in changes.items():
            *parents, last = key.split(".")
            section = data
            for parent in parents:
                section = section[parent]
            section[last] = value
        return Experiment.model_validate(data)


def read_experiment(path: Path, overrides: Iterable[str] = ()) -> tuple[Experiment, Document]:
    """The experiment with its paths made absolute, and the document that can locate its keys."""
    document = read_document(path, overrides)
    return experiment_in(document, path.parent), document


def experiment_in(document: Document, folder: Path) -> Experiment:
    experiment = validate(Experiment, document)
    workdir = Path(os.path.realpath(folder / experiment.workdir))
    root = experiment.data.root or (datasets.default_root() if experiment.data.name in datasets.PUBLIC else None)
    data = experiment.data.model_copy(update={"root": root and workdir / root})
    init_from = experiment.init_from and workdir / experiment.init_from
    return experiment.model_copy(update={"workdir": workdir, "data": data, "init_from": init_from})
