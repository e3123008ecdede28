"""The one error for bad input. It says where, what, and what to do."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Problem:
    message: str
    key: str = ""  # dotted, as in `train.batch_size`
    place: str = ""  # as in `exp.yaml:14`; a `Document` fills it in from the key

    def __str__(self) -> str:
        return ": ".join(part for part in (self.place, self.key, self.message) if part)


class InputError(Exception):
    """Something that the user can fix in their files or options. It is shown without a traceback."""

    def __init__(self, message: str, key: str = "", place: str = "") -> None:
        super().__init__(message)
        self.problems = [Problem(message, key, place)]

    @classmethod
    def of(cls, problems: Iterable[Problem]) -> InputError:
        error = cls("")
        error.problems = list(problems)
        return error

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


def suggest(word: str, choices: Iterable[str], most: int = 16) -> str:
    """A sentence that offers the nearest choice, or else lists them."""
    known = list(choices)
    if near := difflib.get_close_matches(word.lower(), known, n=1):
        return f"Did you mean {near[0]}?"
    return f"Choose from: {', '.join(known[:most])}{', ...' if len(known) > most else '.'}"
