"""Joins what single ranks report into whole rows.

Ranks report to the supervisor instead of to each other, so that metrics never make one replica wait for another.
"""

from __future__ import annotations

import math
from collections import defaultdict

from hpcpar.results.tables import Row


class Collator:
    """Holds back the parts of each step or epoch until all of them are there, and all of those before it."""

    def __init__(self, key: str, parts: int, first: int | None = 0) -> None:
        self._key = key
        self._parts = parts
        self.next = first  # None: not known yet
        self._waiting: dict[int, dict[int, Row]] = defaultdict(dict)

    def add(self, rank: int, rows: list[Row]) -> list[list[Row]]:
        """Return the sets of parts that are now due, each in the order of ranks. A row may name another `sender`."""
        for row in rows:
            self._waiting[row[self._key]][row.pop("sender", rank)] = row
        complete = []
        while self.next is not None and len(self._waiting.get(self.next, ())) == self._parts:
            parts = self._waiting.pop(self.next)
            complete.append([parts[sender] for sender in sorted(parts)])
            self.next += 1
        return complete


def join_step(parts: list[Row]) -> Row:
    """One row of `steps` from the ranks' parts. Those of the loss are already weighted; those of norms are squares."""
    return {
        **parts[0],
        "loss": sum(part["loss"] for part in parts),
        **{key: math.sqrt(sum(part.get(key, 0) for part in parts)) for key in ("grad_norm", "grad_distance")},
        "seconds": max(part["seconds"] for part in parts),
    }
