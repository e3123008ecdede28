"""The experiment's `data` section, and the mistakes that lie between its keys."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import Field, PlainSerializer, PlainValidator, model_validator

from hpcpar.config import datasets
from hpcpar.config.component import Component
from hpcpar.config.errors import Problem
from hpcpar.config.imports import is_import_path
from hpcpar.config.reader import Plain, interpret
from hpcpar.config.schema import Section
from hpcpar.config.values import Arguments, Count, Location, Size, Whole, one_of, one_or_more


class Normalize(Section):
    mean: Annotated[list[float], one_or_more, Field(min_length=1)]
    std: Annotated[list[Annotated[float, Field(gt=0)]], one_or_more, Field(min_length=1)]


class Augment(Section):
    crop: Whole = 0
    flip: bool = False

    @model_validator(mode="before")
    @classmethod
    def _usual_if_empty(cls, data: Any) -> Any:
        return {"crop": 4, "flip": True} if data == {} else data


def _switch_or(section: type[Section], example: str) -> tuple[PlainValidator, PlainSerializer]:
    def parse(value: Any) -> Any:
        if isinstance(switch := interpret(Plain(value)) if isinstance(value, str) else value, bool):
            return switch
        if isinstance(value, dict | section) or is_import_path(str(value)):
            return section.model_validate(value)
        raise ValueError(f"Expected true, false or {example}, but got {value!r}.")

    return PlainValidator(parse), PlainSerializer(lambda v: v if isinstance(v, bool) else v.model_dump())


_NORMALIZE = _switch_or(Normalize, "{mean: 0.5, std: 0.5}")
_AUGMENT = _switch_or(Augment, "{crop: 4, flip: true}")
_TEST = _switch_or(Component, "{name: module:factory}")


class Data(Section):
    name: Annotated[str, one_of(*datasets.SOURCES)] | None = None
    args: Arguments = Field(default_factory=dict)
    root: Location | None = None
    train: Component | None = None
    val: Component | None = None
    test: Annotated[bool | Component, _TEST[0], _TEST[1]] = False
    limit: Count | None = None
    eval_limit: Count | None = None
    shuffle: bool = True
    size: Size | None = None
    normalize: Annotated[bool | Normalize | None, _NORMALIZE[0], _NORMALIZE[1]] = None
    augment: Annotated[bool | Augment, _AUGMENT[0], _AUGMENT[1]] = False
    workers: Whole = 0

    @model_validator(mode="before")
    @classmethod
    def _name_alone(cls, data: Any) -> Any:
        return {"name": data} if isinstance(data, str) else data


def samples_neighbours(data: Data, model_name: str) -> bool:
    """Whether the inputs are sampled neighbourhoods, whose shapes change from one micro-batch to the next."""
    return data.name == "graph" and model_name != "mlp" and data.args.get("fanout") != []


def data_problems(data: Data) -> Iterator[Problem]:
    if data.name == "image_folder" and not (data.root and data.root.is_dir()):
        cause = f"There is no folder {data.root}." if data.root else "image_folder needs it."
        yield Problem(f"{cause} Name the folder that holds a folder for each class.", "data.root")
    if data.name in ("hdf5", "graph") and not (data.root and data.root.is_file()):
        cause = f"There is no file {data.root}." if data.root else f"{data.name} needs it."
        yield Problem(f"{cause} Name the {'HDF5' if data.name == 'hdf5' else '.npz'} file.", "data.root")
    if data.name == "text" and not (data.root and data.root.exists()):
        cause = f"There is no file or folder {data.root}." if data.root else "text needs it."
        yield Problem(f"{cause} Name a text file, or the folder that holds train.txt.", "data.root")
    if data.name in ("text", "graph"):
        for key in ("size", "normalize", "augment"):
            if getattr(data, key):
                yield Problem(f"This is for images, and {data.name} has none. Remove it.", f"data.{key}")
    if data.name and data.train:
        yield Problem("Both a built-in source and your own dataset are named. Remove name or train.", "data.train")
    elif not data.name and not data.train:
        yield Problem("No data is named. Add name (a built-in source) or train (your own dataset).", "data")
    elif data.train:
        if data.test is True:
            yield Problem("Your own data has no built-in test split. Write {name: module:factory}.", "data.test")
        if data.normalize is True:
            yield Problem("The statistics of your own data are not known. Write {mean: M, std: S}.", "data.normalize")
        if data.root:
            yield Problem("Only built-in sources read it. Pass it in data.train.args.", "data.root")
    if data.args and data.name not in ("synthetic", "hdf5", "text", "graph"):
        message = "Only synthetic, hdf5, text and graph take these; your own dataset's go in data.train.args."
        yield Problem(message, "data.args")
