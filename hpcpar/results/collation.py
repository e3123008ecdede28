"""Joins what single ranks report into whole rows.

Ranks report to the supervisor instead of to each other, so that metrics never make one replica wait for another.
"""

from __future__ import annotations

import math
from collections import defaultdict

from hpcpar.results.tables import Row


class Collator:
    """Holds back the parts of each step or epoch until all of them are there."""

    def __init__(self, key: str, parts: int) -> None:
        self._key = key
        self._parts = parts
        self._waiting: dict[int, dict[int, Row]] = defaultdict(dict)

    def add(self, rank: int, rows: list[Row]) -> list[list[Row]]:
        """Return the sets of parts that these rows complete, each in the order of ranks."""
        complete = []
        for row in rows:
            parts = self._waiting[row[self._key]]
            parts[rank] = row
            if len(parts) == self._parts:
                complete.append([parts[sender] for sender in sorted(parts)])
                del self._waiting[row[self._key]]
        return complete


def join_step(parts: list[Row]) -> Row:
    """One row of `steps` from the ranks' parts. Those of the loss are already weighted; those of norms are squares."""
    return {
        **parts[0],
        "loss": sum(part["loss"] for part in parts),
        **{key: math.sqrt(sum(part.get(key, 0) for part in parts)) for key in ("grad_norm", "grad_distance")},
        "seconds": max(part["seconds"] for part in parts),
    }
