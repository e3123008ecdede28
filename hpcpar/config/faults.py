"""The experiment's `faults` section: delays that are put in on purpose, to study how a trainer copes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import AfterValidator, Field, model_validator

from hpcpar.config.errors import Problem
from hpcpar.config.schema import Section
from hpcpar.config.values import Count, Whole, one_or_more

Factor = Annotated[float, Field(ge=1)]
Probability = Annotated[float, Field(ge=0, le=1)]


def _span(bounds: list[Any]) -> list[Any]:
    if len(bounds) not in (1, 2) or bounds[0] > bounds[-1]:
        raise ValueError("Give one number, or the least and the most, as in [5, 10].")
    return [bounds[0], bounds[-1]]


Seconds = Annotated[list[Annotated[float, Field(ge=0)]], one_or_more, AfterValidator(_span)]


class Episode(Section):
    replica: Whole
    factor: Factor
    start: Whole = 0
    stop: Count | None = None

    @model_validator(mode="after")
    def _lasts(self) -> Episode:
        if self.stop is not None and self.stop <= self.start:
            raise ValueError("This would last no step. Make stop larger than start.")
        return self


class Stalls(Section):
    probability: Probability = 0.1
    seconds: Seconds = Field([5, 5])


class Stragglers(Section):
    probability: Probability = 0.1
    seconds: Seconds = Field([5, 10])
    epochs: Annotated[list[Count], one_or_more, AfterValidator(_span)] = Field([4, 20])


class Faults(Section):
    slowdown: dict[Whole, Factor] = Field(default_factory=dict)
    rank_slowdown: dict[Whole, Factor] = Field(default_factory=dict)
    episodes: list[Episode] = Field(default_factory=list)
    stalls: Stalls | None = None
    stragglers: Stragglers | None = None

    def factor(self, replica: int, rank: int) -> float:
        """The slowdown that lasts for the whole run."""
        return self.slowdown.get(replica, 1.0) * self.rank_slowdown.get(rank, 1.0)

    def problems(self, replicas: int, ranks: int) -> Iterator[Problem]:
        named = [
            *((f"slowdown.{replica}", "replica", replica, replicas) for replica in self.slowdown),
            *((f"rank_slowdown.{rank}", "rank", rank, ranks) for rank in self.rank_slowdown),
            *((f"episodes.{at}.replica", "replica", each.replica, replicas) for at, each in enumerate(self.episodes)),
        ]
        for key, kind, number, count in named:
            if number >= count:
                yield Problem(f"There is no {kind} {number}. Name one from 0 to {count - 1}.", f"faults.{key}")
