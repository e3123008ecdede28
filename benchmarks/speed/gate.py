"""Where a contender's rank sleeps between its turns."""

from __future__ import annotations

import json
import os
import socket
import time
from typing import Any

import torch

from benchmarks.speed.case import Case

COMPARED_STEPS = 2  # the second loss shows that the gradients and the optimiser's step were the same too


class Gate:
    """Making one waits for the harness, so that no planner measures a machine on which others are still starting."""

    def __init__(self, address: str, case: Case) -> None:
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(address)
        self._stream = connection.makefile("rw")
        self._left, self._steps = case.warmup, case.steps
        self._losses: list[float] = []
        self._started = 0.0
        self.end_turn()

    def note_loss(self, loss: Any, parts: int = 1) -> None:
        """Divided by `parts`, the ranks' losses add up to the mean loss of the global batch."""
        if len(self._losses) < COMPARED_STEPS:
            self._losses.append(float(loss) / parts)

    def after_step(self) -> None:
        self._left -= 1
        if not self._left:
            self._left = self._steps
            self.end_turn()

    def end_turn(self) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        # All processes of a machine share this clock, so a turn can run from the first start to the last end.
        times = {"started": self._started, "ended": time.monotonic()}
        print(json.dumps({**times, "pid": os.getpid(), "losses": self._losses}), file=self._stream, flush=True)
        if not self._stream.readline():
            os._exit(0)  # the harness has no more turns to give
        self._started = time.monotonic()
