"""What a built-in source is opened with."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from hpcpar.config.data import Data
from hpcpar.config.schema import Section, validate_part
from hpcpar.data.labels import Labels

_Arguments = TypeVar("_Arguments", bound=Section)


@dataclass(frozen=True)
class Request:
    data: Data
    seed: int
    neighbours: bool  # without them, a graph gives lone nodes
    labels: Labels

    @property
    def root(self) -> Path:
        return self.data.root or Path()

    def arguments(self, section: type[_Arguments]) -> _Arguments:
        return validate_part(section, self.data.args, "data.args")
