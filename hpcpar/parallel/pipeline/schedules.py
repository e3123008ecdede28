"""The schedules of our own executor: for one stage, the order of its forward and backward passes.

GPipe     stage 0   F0 F1 F2 F3 .  .  B0 B1 B2 B3        holds every micro-batch's activations at once
          stage 1      F0 F1 F2 F3 B0 B1 B2 B3

1F1B      stage 0   F0 F1 .  B0 F2 B1 F3 B2 .  B3        holds at most one for each stage after it, and its own
          stage 1      F0 B0 F1 B1 F2 B2 F3 B3

GEMS      rank 0    F0 .  .  B0 F1 B1 F2 .  .  B2        holds one. Odd micro-batches run on a second copy of the
          rank 1       F0 B0 F1 .  .  B1 F2 B2           model, whose stages lie on the ranks in reverse order
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple


class Action(NamedTuple):
    backward: bool
    microbatch: int


Order = Callable[[int, int, int], list[Action]]  # from a stage, the number of stages, and of micro-batches


def gpipe(stage: int, stages: int, microbatches: int) -> list[Action]:
    return [Action(backward, index) for backward in (False, True) for index in range(microbatches)]


def one_forward_one_backward(stage: int, stages: int, microbatches: int) -> list[Action]:
    ahead = stages - stage - 1
    return [
        action
        for index in range(microbatches + ahead)
        for action in (Action(False, index), Action(True, index - ahead))
        if 0 <= action.microbatch < microbatches
    ]


def gems(stage: int, stages: int, microbatches: int) -> list[Action]:
    return [Action(backward, index) for index in range(microbatches) for backward in (False, True)]


ORDERS: dict[str, Order] = {"gpipe": gpipe, "1f1b": one_forward_one_backward, "gems": gems}
