"""Which rank does what. Ranks count through tiles, then stages, then replicas:

rank      0 1 2 3   4   5     6 7 8 9   10  11
tile      0 1 2 3   0   0     0 1 2 3   0   0
stage     0         1   2     0         1   2
replica   0                   1

so the ranks that talk most, a stage's tiles, are neighbours and tend to share a node.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from hpcpar.config.experiment import Parallel


@dataclass(frozen=True)
class Role:
    replica: int
    stage: int
    tile: int


@dataclass(frozen=True)
class Layout:
    replicas: int
    grids: tuple[tuple[int, ...], ...]  # one for each stage; () where a stage is not tiled

    @classmethod
    def of(cls, parallel: Parallel) -> Layout:
        stages, spatial = parallel.pipeline.stages, parallel.spatial
        if spatial is None or math.prod(spatial.grid) == 1:
            return cls(parallel.replicas, ((),) * stages)
        tiled = spatial.stages or stages
        return cls(parallel.replicas, tuple(spatial.grid if stage < tiled else () for stage in range(stages)))

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *accumulate(map(math.prod, self.grids))]

    @property
    def stages(self) -> int:
        return len(self.grids)

    @property
    def replica_size(self) -> int:
        return self._starts[-1]

    @property
    def size(self) -> int:
        return self.replicas * self.replica_size

    def role(self, rank: int) -> Role:
        replica, offset = divmod(rank, self.replica_size)
        stage = bisect_right(self._starts, offset) - 1
        return Role(replica, stage, offset - self._starts[stage])

    def replica_ranks(self, replica: int) -> range:
        return range(replica * self.replica_size, (replica + 1) * self.replica_size)

    def stage_ranks(self, replica: int, stage: int) -> range:
        """The ranks of one stage, in the order of its tiles."""
        return self.replica_ranks(replica)[self._starts[stage] : self._starts[stage + 1]]
