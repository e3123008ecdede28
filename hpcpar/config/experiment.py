"""The experiment file: what to train, and how to split it. docs/experiments.md describes every key."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, PlainSerializer, PlainValidator

from hpcpar.config import datasets
from hpcpar.config.component import Component
from hpcpar.config.data import Data
from hpcpar.config.faults import Faults
from hpcpar.config.reader import Document, interpret, read_document
from hpcpar.config.schedules import SCHEDULES
from hpcpar.config.schema import Section, validate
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
    one_of,
    one_or_more,
)

Stages = Annotated[Count, Field(le=10_000)]


class Model(Component):
    built_in = None


class Loss(Component):
    built_in = ("cross_entropy", "mse", "nll")

    name: str = "cross_entropy"


class LrSchedule(Component):
    built_in = ("one_cycle", "cosine", "step")

    unit: Annotated[str, one_of("step", "epoch")] | None = None  # what one step of the user's own stands for


class Optimizer(Component):
    built_in = ("sgd", "adam", "adamw")

    name: str = "sgd"
    lr: Annotated[float, Field(ge=0)] | None = None
    lr_schedule: LrSchedule | None = None


class Profile(Section):
    start: Whole = 5
    steps: Count = 3


class Train(Section):
    epochs: Count
    batch_size: Count
    accumulate: Count = 1
    precision: Annotated[str, one_of("fp32", "bf16", "fp16", "fp64")] = "fp32"
    device: Annotated[str, one_of("auto", "cpu", "cuda")] = "auto"
    channels_last: bool | None = None
    recompute: bool = False
    sync_batchnorm: bool = False
    clip_grad_norm: Annotated[float, Field(gt=0)] | None = None
    grad_distance: bool = False
    deterministic: bool = False
    tf32: bool | None = None
    compile: bool = False
    profile: Profile | None = None


class Spatial(Section):
    grid: Grids
    stages: Stages | None = None
    fuse: Annotated[Count, Field(le=64)] = 1


Split = Literal["auto", "even"] | list[int] | list[str]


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
        f"Expected auto, even, a list of layer counts, or a list of the modules that begin stages, but got {value!r}."
    )


Positive = Annotated[float, Field(gt=0)]


class Pipeline(Section):
    stages: Stages = 1
    microbatches: CountOrAuto = 1
    schedule: Annotated[str, one_of(*SCHEDULES)] = "1f1b"
    local_replicas: Count = 1
    split: Annotated[Split, PlainValidator(_split), PlainSerializer(lambda split: split)] = "auto"
    fixed_shapes: bool | None = None
    speeds: list[Positive] | None = None
    bandwidth: list[list[Annotated[float, Field(ge=0)]]] | None = None

    @property
    def chunks(self) -> int:
        return self.stages * (1 if SCHEDULES[self.schedule].shape == "single" else 2)


class Dbs(Section):
    every: Every = 5
    max_share: Count | None = None
    weights: Annotated[str, one_of("samples", "equal")] = "samples"


class Outer(Section):
    lr: Positive = 0.7
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    nesterov: bool = True


class Averaging(Section):
    every: EveryOrTime = "epoch"
    warmup: Whole = 0
    outer: Outer | None = None
    reset_momentum: bool = False


class Parallel(Section):
    replicas: Count = 1
    spatial: Spatial | None = None
    pipeline: Pipeline = Field(default_factory=Pipeline)
    dbs: Dbs | None = None
    averaging: Averaging | None = None

    @property
    def needs_mpi(self) -> bool:
        return self.averaging is not None and self.replicas > 1


class Checkpoint(Section):
    enabled: bool = True
    every: EveryOrTime = timedelta(minutes=30)
    keep: Count = 3
    best: bool = True


class Resources(Section):
    time: Duration = timedelta(hours=1)
    budget: Hours | None = None
    retries: Whole = 3
    watchdog: Moments | None = None
    gpus_per_rank: GpuShare | None = None
    gpu_map: Annotated[list[Whole], Field(min_length=1)] | None = None
    cpus_per_rank: Count | None = None


class Snapshot(Section):
    enabled: bool = True
    max_size: Bytes = 100 * 2**20
    exclude: Annotated[list[Line], one_or_more] = Field(default_factory=list)


class Experiment(Section):
    name: Line
    seed: Annotated[Whole, Field(lt=2**63)] = 0
    workdir: Location = Path()
    model: Model
    init_from: Location | None = None
    data: Data
    loss: Loss = Field(default_factory=Loss)
    metrics: dict[Line, Component] = Field(default_factory=dict)
    optimizer: Optimizer = Field(default_factory=Optimizer)
    train: Train
    parallel: Parallel = Field(default_factory=Parallel)
    faults: Faults = Field(default_factory=Faults)
    checkpoint: Checkpoint = Field(default_factory=Checkpoint)
    snapshot: Snapshot = Field(default_factory=Snapshot)
    resources: Resources = Field(default_factory=Resources)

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
    workdir = (folder / experiment.workdir).resolve()
    root = experiment.data.root or (datasets.default_root() if experiment.data.name in datasets.PUBLIC else None)
    data = experiment.data.model_copy(update={"root": root and workdir / root})
    init_from = experiment.init_from and workdir / experiment.init_from
    return experiment.model_copy(update={"workdir": workdir, "data": data, "init_from": init_from})
