"""Picks the cause of a failed attempt from among its echoes.

When one rank dies, its peers fail in their next collective and the launcher kills the rest. All of that arrives within
moments, in no fixed order.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from hpcpar.results.run_directory import RunDirectory, tail

# A rank that raises stays alive until the supervisor hangs up, so its error cannot be the echo of another's death
# unless it was raised in a collective.
_MOST_TELLING_FIRST = ("raised", "vanished", "launcher", "echo")


@dataclass(frozen=True)
class Failure:
    kind: Literal["raised", "vanished", "launcher", "echo"]
    text: str
    rank: int | None = None


def explain(failures: list[Failure], run: RunDirectory) -> str:
    """The first failure of the most telling kind, with the logs that bear on it."""
    cause = min(failures, key=lambda failure: _MOST_TELLING_FIRST.index(failure.kind))
    if cause.kind in ("raised", "echo"):
        return cause.text
    text = cause.text
    if cause.rank is not None:
        text += "".join(f"\n{failure.text}" for failure in failures if failure.kind == "launcher")
    return text + tail(run.rank_log(cause.rank or 0), lines=25) + tail(run.launcher_log)
