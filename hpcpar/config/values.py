"""The types of single values, each in its usual spellings."""

from __future__ import annotations

import contextlib
import math
import os
import re
from datetime import timedelta
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, PlainValidator

from hpcpar.config.errors import suggest
from hpcpar.config.reader import interpret

_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_WITH_UNIT = r"(\d+(?:\.\d+)?)\s*(d(?:ays?)?|h(?:ours?|rs?)?|m(?:inutes?|ins?)?|s(?:econds?|ecs?)?)\s*"


def one_of(*choices: str) -> BeforeValidator:
    """Accept a word from a list, in any letter case."""

    def choose(value: Any) -> str:
        word = str(value).strip().lower()
        if word not in choices:
            raise ValueError(f"{value!r} is not known. {suggest(word, choices)}")
        return word

    return BeforeValidator(choose)


def parse_duration(value: Any) -> timedelta:
    """Any of Slurm's forms (M, M:S, H:M:S, D-H, D-H:M, D-H:M:S), or numbers with units, as in `1h30m`."""
    text = str(value).strip().lower()
    seconds = 0.0
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif re.fullmatch(f"(?:{_WITH_UNIT})+", text):
        seconds = sum(float(number) * _UNITS[unit[0]] for number, unit in re.findall(_WITH_UNIT, text))
    elif re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", text):
        numbers = re.split("[-:]", text)
        units = "dhms" if "-" in text else "hms" if len(numbers) == 3 else "ms"
        seconds = sum(int(number) * _UNITS[unit] for number, unit in zip(numbers, units, strict=False))
    if not 0 < seconds <= 3650 * _UNITS["d"]:
        raise ValueError(f"{value!r} is not a length of time. Write it as 12h, 1h30m, 12:00:00 or 1-06:30:00.")
    return timedelta(seconds=seconds)


def slurm_time(duration: timedelta) -> str:
    """A duration as Slurm writes it, rounded up to the whole minutes that Slurm counts in."""
    hours, minutes = divmod(math.ceil(duration.total_seconds() / 60), 60)
    days, hours = divmod(hours, 24)
    return f"{f'{days}-' if days else ''}{hours:02}:{minutes:02}:00"


def parse_bytes(value: Any) -> int:
    """`40G`, `40 GB` and `40GiB` are the same, in powers of 1,024 as Slurm and GPU makers count."""
    if type(value) is int:
        return value
    if found := re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(?:i?b)?|b)", str(value).strip().lower()):
        return round(float(found[1]) * 1024 ** " kmgt".index(found[2] or " "))
    raise ValueError(f"{value!r} is not an amount of memory. Write it with a unit, as in 40G or 512MB.")


def _with_byte_unit(count: int) -> str:
    power = next(power for power in (4, 3, 2, 1, 0) if count % 1024**power == 0)
    return f"{count // 1024**power}{'BKMGT'[power]}"


def _whole(value: Any) -> Any:
    """Let `1e4` count as a whole number."""
    number = interpret(value)
    return int(number) if isinstance(number, float) and number.is_integer() else value


def _extents(value: Any) -> tuple[int, ...]:
    parts = value if isinstance(value, list | tuple) else re.split(r"[xX\u00d7]", str(value))
    words = [str(part).strip() for part in parts]
    return tuple(map(int, words)) if all(word.isdecimal() and int(word) > 0 for word in words) else ()


def _grid(value: Any) -> tuple[int, ...]:
    extents = () if isinstance(value, list) else _extents(value)
    if len(extents) not in (2, 3):
        raise ValueError(f"{value!r} is not a grid. Write rows x columns, as in 2x2; or 2x2x1 for volumes.")
    return extents


def _grids(value: Any) -> tuple[int, ...] | list[tuple[int, ...]]:
    return [_grid(each) for each in value] if isinstance(value, list) and value else _grid(value)


def _size(value: Any) -> tuple[int, ...]:
    extents = _extents(value)
    if len(extents) not in (1, 2, 3):
        raise ValueError(f"{value!r} is not an image size. Write 224, or height x width as in 480x640, or 64x96x96.")
    return extents * 2 if len(extents) == 1 else extents


def _every(value: Any) -> int | Literal["epoch"]:
    word = str(_whole(value)).strip().lower()
    if word == "epoch":
        return "epoch"
    if not word.isdecimal() or int(word) < 1:
        raise ValueError(f"Expected a number of steps or the word epoch, but got {value!r}.")
    return int(word)


def _every_or_time(value: Any) -> int | Literal["epoch"] | timedelta:
    """A bare number counts steps here, not minutes."""
    with contextlib.suppress(ValueError):
        return _every(value)
    if not str(value).strip().isdecimal():
        with contextlib.suppress(ValueError):
            return parse_duration(value)
    raise ValueError(f"Expected a number of steps, the word epoch, or a time such as 30s, but got {value!r}.")


def _with_unit(value: Any) -> Any:
    """A length of time in the largest unit that keeps it whole."""
    if not isinstance(value, timedelta):
        return value
    seconds = value.total_seconds()
    unit = next((unit for unit in "hm" if seconds % _UNITS[unit] == 0), "s")
    return f"{seconds / _UNITS[unit]:f}".rstrip("0").rstrip(".") + unit


def _duration_in(unit: str) -> PlainValidator:
    """A bare number counts this unit."""
    return PlainValidator(
        lambda value: parse_duration(f"{value}{unit}" if re.fullmatch(r"[\d.]+", str(value)) else value)
    )


def _count_or_auto(value: Any) -> int | Literal["auto"]:
    word = str(_whole(value)).strip().lower()
    if word == "auto":
        return "auto"
    if not word.isdecimal() or int(word) < 1:
        raise ValueError(f"Expected a whole number of at least 1, or the word auto, but got {value!r}.")
    return int(word)


def _gpu_share(value: Any) -> float:
    """0, 1, or one over the number of ranks that share a GPU."""
    try:
        share = float(Fraction(str(value).replace(" ", "")))
    except (ValueError, ZeroDivisionError, OverflowError):
        share = -1.0
    if share == 0:
        return 0.0
    if 0.001 <= share <= 1 and abs(share * round(1 / share) - 1) < 0.011:
        return 1 / round(1 / share)
    raise ValueError(
        f"A rank cannot use {value} GPUs. Write 1, 0 for none, or 1/2, 1/3, ... for ranks that share one; "
        "more GPUs need more ranks."
    )


def _path(value: Any) -> Any:
    def variable(match: re.Match[str]) -> str:
        name = match[1] or match[2]
        if match[0] == "$$":
            return "$"
        if name not in os.environ:
            raise ValueError(f"The variable {name} is not set. Set it, or write $$ for a dollar sign.")
        return os.environ[name]

    if not isinstance(value, str):
        return value
    return os.path.expanduser(re.sub(r"\$\$|\$(\w+)|\$\{(\w+)\}", variable, value))


def _one_line(text: str) -> str:
    if not text.strip() or not text.isprintable():
        raise ValueError(f"Expected one line of text, but got {text!r}.")
    return text


def crossed(extents: Any) -> Any:
    """A grid or a size as it is written; or a list of them."""
    return [crossed(each) for each in extents] if isinstance(extents, list) else "x".join(map(str, extents))


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str | int | float) else value


Whole = Annotated[int, BeforeValidator(_whole), Field(ge=0)]
Count = Annotated[int, BeforeValidator(_whole), Field(ge=1)]
Line = Annotated[str, AfterValidator(_one_line)]
Arguments = Annotated[dict[str, Any], BeforeValidator(interpret)]
Duration = Annotated[timedelta, PlainValidator(parse_duration), PlainSerializer(slurm_time)]
Hours = Annotated[timedelta, _duration_in("h"), PlainSerializer(_with_unit)]
Moments = Annotated[timedelta, _duration_in("s"), PlainSerializer(_with_unit)]
Bytes = Annotated[int, PlainValidator(parse_bytes), PlainSerializer(_with_byte_unit)]
Grids = Annotated[tuple[int, ...] | list[tuple[int, ...]], PlainValidator(_grids), PlainSerializer(crossed)]
Size = Annotated[tuple[int, ...], PlainValidator(_size), PlainSerializer(crossed)]
Every = Annotated[int | Literal["epoch"], PlainValidator(_every), PlainSerializer(lambda every: every)]
EveryOrTime = Annotated[int | Literal["epoch"] | timedelta, PlainValidator(_every_or_time), PlainSerializer(_with_unit)]
CountOrAuto = Annotated[int | Literal["auto"], PlainValidator(_count_or_auto), PlainSerializer(lambda count: count)]
GpuShare = Annotated[float, PlainValidator(_gpu_share)]
Location = Annotated[Path, BeforeValidator(_path), PlainSerializer(lambda path: str(path).replace("$", "$$"))]
one_or_more = BeforeValidator(_listed)
