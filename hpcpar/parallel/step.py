"""The plug point for forward and backward passes, and its plain variant."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from hpcpar.runtime.clock import Clock

Score = Callable[[int, Any], torch.Tensor]  # from a micro-batch's number and the model's output, its weighted loss


class Step(Protocol):
    """`inputs` has an entry for each micro-batch; ranks that do not take the model's input get None for each."""

    def train(self, inputs: Sequence[Any], score: Score) -> None:
        """Add the micro-batches' gradients to those of this rank's parameters."""

    def evaluate(self, inputs: Sequence[Any], score: Score) -> None: ...


class PlainStep:
    def __init__(self, forward: Callable[[Any], Any], clock: Clock) -> None:
        self._forward = forward
        self._clock = clock

    def train(self, inputs: Sequence[Any], score: Score) -> None:
        with self._clock.computing():
            for index, microbatch in enumerate(inputs):
                score(index, self._forward(microbatch)).backward()

    def evaluate(self, inputs: Sequence[Any], score: Score) -> None:
        with self._clock.computing():
            for index, microbatch in enumerate(inputs):
                score(index, self._forward(microbatch))
