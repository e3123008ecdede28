"""The pipeline schedules, and what each asks of a layout.

A *stage* is a position in the pipeline, and a *chunk* is a run of layers. Most schedules put one chunk on each stage:

    stage    0  1  2        0  1  2        0  1  2
    chunks   0  1  2        0  1  2        0  1  2
                            3  4  5        5  4  3
             single         looped         v
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, NamedTuple

Shape = Literal["single", "looped", "v"]


def _in_equal_rounds(microbatches: int, stages: int) -> bool:
    return microbatches % max(microbatches // stages, 1) == 0


class Schedule(NamedTuple):
    shape: Shape
    in_torch: str | None  # its class in torch.distributed.pipelining
    takes: Callable[[int, int], bool] = lambda microbatches, stages: True
    holds_all: bool = False  # whether every micro-batch's activations are held at once
    defers_weights: bool = False  # whether the weights' gradients are a pass of their own


SCHEDULES = {
    "gpipe": Schedule("single", "ScheduleGPipe", holds_all=True),
    "1f1b": Schedule("single", "Schedule1F1B"),
    "gems": Schedule("single", None, lambda microbatches, stages: microbatches > 1),
    "interleaved_1f1b": Schedule("looped", "ScheduleInterleaved1F1B", _in_equal_rounds),
    "looped_bfs": Schedule("looped", "ScheduleLoopedBFS", holds_all=True),
    "zero_bubble": Schedule("looped", "ScheduleInterleavedZeroBubble", _in_equal_rounds, defers_weights=True),
    "zbv": Schedule("v", "ScheduleZBVZeroBubble", defers_weights=True),
    "dualpipe_v": Schedule(
        "v", "ScheduleDualPipeV", lambda microbatches, stages: microbatches >= 2 * stages, defers_weights=True
    ),
}
