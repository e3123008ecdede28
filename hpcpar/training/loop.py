"""The one training loop. All that differs between layouts lies behind `step`, `sync` and `shares`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from hpcpar.parallel.replicas.shares import Shares
from hpcpar.parallel.replicas.sync import Sync
from hpcpar.parallel.step import Step
from hpcpar.runtime.group import Group
from hpcpar.training.feed import Feed, Portion
from hpcpar.training.objective import Objective, Tally
from hpcpar.training.precision import LossScale
from hpcpar.training.reporting import Reporter
from hpcpar.training.stages import Holding


@dataclass
class Trainer:
    epochs: int
    holding: Holding
    feed: Feed
    step: Step
    sync: Sync
    shares: Shares
    objective: Objective
    optimizer: torch.optim.Optimizer
    loss_scale: LossScale
    scoring: Group | None  # the ranks whose losses make up one step's mean; None on a rank that computes no loss
    tiles: int  # of this rank's stage
    steps_alone: bool  # whether a replica steps on the mean of its own part, not of the global batch
    reporter: Reporter

    def run(self) -> None:
        for epoch in range(self.epochs):
            self.reporter.start_epoch()
            trained = self.train_epoch(epoch)
            self.reporter.end_training(epoch, self.shares.sizes)
            self.reporter.end_epoch(epoch, self.feed.lengths["train"], trained, self.evaluate("val"))
        if "test" in self.feed.lengths:
            self.reporter.tested(self.feed.lengths["test"], self.evaluate("test"))

    def train_epoch(self, epoch: int) -> Tally:
        tally, parameters = Tally(), self.holding.parameters()
        self.holding.model.train()
        self.shares.start_epoch()
        for portion in self.feed.portions("train", epoch):
            for parameter in parameters:
                parameter.grad = None
            loss = self.compute_gradients(portion, tally)
            if self.loss_scale.unscale(parameters):
                with self.feed.clock.computing():
                    self.optimizer.step()
            self.sync.after_step(portion.samples)
            self.shares.after_step(portion.samples)
            if self.scoring:
                self.reporter.step(epoch, loss, self.optimizer.param_groups[0].get("lr"), portion.samples)
        self.sync.after_epoch()
        return tally

    def compute_gradients(self, portion: Portion, tally: Tally) -> Any:
        """Returns this rank's part of the step's loss."""
        weight = self._step_weight(portion)
        parts = []

        def score(index: int, outputs: Any) -> torch.Tensor:
            part = self.objective.total(outputs, portion.targets[index], portion.sizes[index], tally) / weight
            parts.append(part.detach())
            return part if self.loss_scale.value == 1 else part * self.loss_scale.value

        self.step.train(portion.inputs, score)
        self.sync.after_backward()
        loss = sum(parts[1:], parts[0]) if parts else 0.0
        return loss * (portion.samples / portion.global_samples) if self.steps_alone else loss

    def _step_weight(self, portion: Portion) -> Any:
        """What a step's totals are divided by. Every tile scores the whole output, so a sample counts on each."""
        if not (self.scoring and self.objective.weighs_labels):
            return self.tiles * (portion.samples if self.steps_alone else portion.global_samples)
        weight = self.objective.zero()
        for targets, size in zip(portion.targets, portion.sizes, strict=True):
            weight += self.objective.weight(targets, size)
        weight = self.scoring.all_reduce(weight)
        return weight.where(weight > 0, 1)

    @torch.no_grad()
    def evaluate(self, split: str) -> Tally:
        tally = Tally()
        if split in self.feed.lengths:
            self.holding.model.eval()
            for portion in self.feed.portions(split, epoch=0):
                self._evaluate(portion, tally)
        return tally

    def _evaluate(self, portion: Portion, tally: Tally) -> None:
        self.step.evaluate(
            portion.inputs,
            lambda at, outputs: self.objective.total(outputs, portion.targets[at], portion.sizes[at], tally),
        )
