"""The experiment file's `sweep`: a grid or a list of points, each of which is an experiment of its own."""

from __future__ import annotations

import copy
import itertools
import math
from dataclasses import dataclass
from typing import Any

from hpcpar.config.errors import InputError
from hpcpar.config.reader import Document, interpret

MAX_POINTS = 10_000

_CAP = "max_running"


@dataclass(frozen=True)
class Point:
    document: Document  # with the point's values in place, and without `sweep`
    values: dict[str, Any]  # by dotted key; empty if there is no sweep


def expand(document: Document) -> tuple[list[Point], int | None]:
    """The points, and how many of them may run at once. In a grid, the last key changes fastest."""
    sweep = document.data.get("sweep") or {}
    base = Document(document.name, {k: v for k, v in document.data.items() if k != "sweep"}, document.places)
    with document.locating():
        if not isinstance(sweep, list | dict):
            raise InputError("Write a grid, as in {seed: [0, 1]}, or a list of points, as in [{seed: 0}].", "sweep")
        listed, where = (sweep, "sweep") if isinstance(sweep, list) else (sweep.get("points"), "sweep.points")
        grid = {} if isinstance(sweep, list) else {k: v for k, v in sweep.items() if k not in ("points", _CAP)}
        axes = ([] if listed is None else [_listed(listed, where)]) + _axes(grid, "")
        if (count := math.prod(map(len, axes))) > MAX_POINTS:
            raise InputError(f"This has {count:,} points, and the most is {MAX_POINTS:,}. Divide it.", "sweep")
        cap = interpret(sweep.get(_CAP)) if isinstance(sweep, dict) else None
        if cap is not None and not (str(cap).isdecimal() and int(cap) > 0):
            raise InputError(f"Expected a whole number of at least 1, but got {cap!r}.", f"sweep.{_CAP}")
        return [_point(base, itertools.chain(*each)) for each in itertools.product(*axes)], cap and int(cap)


_Setting = tuple[str, Any, str]  # a key, its value, and the key that it was written at


def _axes(grid: dict[str, Any], prefix: str) -> list[list[list[_Setting]]]:
    axes = []
    for name, values in grid.items():
        key = prefix + name
        if isinstance(values, dict):
            axes += _axes(values, f"{key}.")
        elif isinstance(values, list) and values:
            axes.append([[(key, value, f"sweep.{key}")] for value in values])
        else:
            raise InputError("List the values to try, as in [0, 1].", f"sweep.{key}")
    return axes


def _listed(points: Any, where: str) -> list[list[_Setting]]:
    if not (isinstance(points, list) and points and all(isinstance(point, dict) and point for point in points)):
        raise InputError("Give each point its keys, as in [{seed: 0}, {seed: 1, train.epochs: 5}].", where)
    return [_settings(point, "", f"{where}.{at}") for at, point in enumerate(points)]


def _settings(point: dict[str, Any], prefix: str, where: str) -> list[_Setting]:
    """A section in a point changes the keys that it names, and keeps the others."""
    return [
        setting
        for name, value in point.items()
        for setting in (
            _settings(value, f"{prefix}{name}.", where)
            if isinstance(value, dict) and value
            else [(prefix + name, value, f"{where}.{prefix}{name}")]
        )
    ]


def _point(base: Document, settings: Any) -> Point:
    document, values = copy.deepcopy(base), {}
    for key, value, written in settings:
        if key in values:
            raise InputError("Both the grid and the points set this. Keep one.", written)
        if (place := base.places.get(key, "")).startswith("--set"):
            raise InputError(
                f"The sweep sets this too. Write --set 'sweep.{key}=[...]' to change its values.", key, place
            )
        document.assign(key, copy.deepcopy(value), base.place_of(written))
        values[key] = interpret(value)
    return Point(document, values)
