"""Runs one stage through a schedule.

What an action must send is posted in one batch with what the next action must receive. Neighbours then meet in matching
batches, so the pipeline cannot deadlock even where a send waits for its receive, as on NCCL.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from hpcpar.parallel.pipeline.boundary import Boundary, Crossing
from hpcpar.parallel.pipeline.schedules import Schedule, forward_only
from hpcpar.parallel.step import Score
from hpcpar.runtime.group import Exchange, Group, Transfer
from hpcpar.runtime.mail import Mail


class PipelinedStep:
    def __init__(
        self,
        forward: Callable[..., Any],
        stage: int,
        stages: int,
        schedule: Schedule,
        before: Boundary | None,
        after: Boundary | None,
        group: Group,
        mail: Mail,
    ) -> None:
        self._stage_forward = forward
        self._position = stage, stages
        self._schedule = schedule
        self._before = before
        self._after = after
        self._group = group
        self._clock = group.clock
        self._mail = mail
        self._outbox: list[Transfer] = []
        self._under_way: Exchange | None = None
        # For each micro-batch between its two passes:
        self._received: dict[int, list[Crossing]] = {}
        self._sent: dict[int, list[Crossing]] = {}
        self._losses: dict[int, torch.Tensor] = {}

    def train(self, inputs: Sequence[Any], score: Score) -> None:
        self._run(self._schedule, inputs, score)

    def evaluate(self, inputs: Sequence[Any], score: Score) -> None:
        self._run(forward_only, inputs, score)

    def _run(self, schedule: Schedule, inputs: Sequence[Any], score: Score) -> None:
        for backward, index in schedule(*self._position, len(inputs)):
            if backward:
                self._backward(index)
            else:
                self._forward(index, inputs[index], score)
        last = self._post([])
        self._complete(last)
        with self._clock.section("idle"):
            last.finish()
            self._mail.flush()

    def _forward(self, index: int, microbatch: Any, score: Score) -> None:
        values = (microbatch,)
        received: list[Crossing] = []
        if self._before:
            with self._clock.section("idle"):
                announcement, received, receives = self._before.await_announcement()
            self._complete(self._post(receives))
            values = self._before.unpack(announcement, received)
        else:
            self._complete(self._post([]))
        with self._clock.computing():
            outputs = self._stage_forward(*values)
            loss = None if self._after else score(index, outputs)
        sent: list[Crossing] = []
        if self._after:
            sent, self._outbox = self._after.announce(outputs)
        if torch.is_grad_enabled():
            self._received[index], self._sent[index] = received, sent
            if loss is not None:
                self._losses[index] = loss

    def _backward(self, index: int) -> None:
        received, sent = self._received.pop(index), self._sent.pop(index)
        if self._after:
            exchange = self._post(self._after.expect_gradients(sent))
            with self._clock.section("idle"):
                used = self._after.await_gradients()
            self._complete(exchange)
            with self._clock.computing():
                self._after.backward(sent, used)
        else:
            self._complete(self._post([]))
            with self._clock.computing():
                self._losses.pop(index).backward()
        if self._before:
            self._outbox = self._before.return_gradients(received)

    def _post(self, receives: list[Transfer]) -> Exchange:
        sends, self._outbox = self._outbox, []
        with self._clock.section("comm"):
            return self._group.start_exchange(sends, receives)

    def _complete(self, exchange: Exchange) -> None:
        """Wait for the receives. Sends may go on during one action, which bounds the memory that they hold."""
        with self._clock.section("comm"):
            exchange.receive()
        if self._under_way:
            with self._clock.section("idle"):
                self._under_way.finish()
        self._under_way = exchange
