"""The loss and the accuracy, in a form that adds up exactly over micro-batches, tiles and replicas.

A mean is a total over a weight. The weight is usually the number of samples, but cross-entropy with class weights or
ignored labels divides by the weight of its labels, so averaging its means by samples would give another gradient.
"""

from __future__ import annotations

import copy
import math
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from hpcpar.config.errors import InputError
from hpcpar.parallel.spatial.halo import gather
from hpcpar.training.components import Criterion
from hpcpar.training.precision import Precision

_LABEL_LOSSES = (nn.CrossEntropyLoss, nn.NLLLoss)


class Tally:
    """Running sums that stay on the device until they are read."""

    def __init__(self) -> None:
        self.loss: Any = 0.0
        self.weight: Any = 0.0
        self.correct: Any = 0
        self.labels: Any = 0

    def sums(self) -> torch.Tensor:
        return torch.tensor(
            [float(self.loss), float(self.weight), float(self.correct), float(self.labels)], dtype=torch.float64
        )

    @staticmethod
    def means(sums: torch.Tensor) -> tuple[float, float]:
        """The loss and the accuracy, from the sums of all ranks."""
        loss, weight, correct, labels = sums.tolist()
        return loss / weight if weight else math.nan, correct / labels if labels else math.nan


class Objective:
    def __init__(self, criterion: Criterion, precision: Precision, example: Any, labels_may_be_ignored: bool) -> None:
        """`example` is a batch of targets."""
        if isinstance(criterion, nn.Module):
            criterion = criterion.to(precision.device, precision.dtype)
        self._criterion: Any = criterion
        self._precision = precision
        self._by_labels = type(criterion) in _LABEL_LOSSES and _are_labels(example)
        self._ignored = getattr(criterion, "ignore_index", None)
        if self._by_labels:
            self._criterion = copy.copy(criterion)
            self._criterion.reduction = "sum"
        # If not, the weight of a batch is its number of samples, which every rank knows without asking the others.
        self.weighs_labels = self._by_labels and (
            labels_may_be_ignored or self._criterion.weight is not None or self._criterion.ignore_index >= 0
        )

    def zero(self) -> torch.Tensor:
        """A start for adding up weights."""
        return torch.zeros((), dtype=self._precision.dtype, device=self._precision.device)

    def weight(self, targets: Any, samples: int) -> Any:
        if not self.weighs_labels:
            return samples
        counted = targets != self._ignored
        if self._criterion.weight is None:
            return counted.sum()
        return (self._criterion.weight[targets.long() * counted] * counted).sum()

    def total(self, outputs: Any, targets: Any, samples: int, tally: Tally) -> torch.Tensor:
        """The loss of one micro-batch times its weight. It is also added to the tally."""
        outputs = tree_map_only(torch.Tensor, gather, outputs)
        self._require_matching(outputs, targets)
        with self._precision.autocast():
            loss = self._criterion(outputs, targets.long() if self._by_labels else targets)
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            raise InputError("The loss must return one number, as a tensor: the mean over the batch.", "loss")
        total = loss.reshape(()) if self._by_labels else loss.reshape(()) * samples
        tally.loss += total.detach().double()
        tally.weight += self.weight(targets, samples)
        if _classifies(outputs, targets):
            tally.correct += (outputs.detach().argmax(1) == targets).sum()
            tally.labels += (targets != self._ignored).sum() if self.weighs_labels else targets.numel()
        return total

    def _require_matching(self, outputs: Any, targets: Any) -> None:
        if type(self._criterion) in (*_LABEL_LOSSES, nn.MSELoss) and not isinstance(outputs, torch.Tensor):
            kind = type(outputs).__name__
            raise InputError(
                f"The model returns a {kind}, but this loss takes a tensor. Name a loss of your own.", "loss"
            )
        if type(self._criterion) is nn.MSELoss and outputs.shape != targets.shape:
            raise InputError(
                f"The outputs have the shape {tuple(outputs.shape)} and the targets {tuple(targets.shape)}, so mse "
                "would compare each output with other samples' targets. Give them the same shape.",
                "loss",
            )


def _are_labels(targets: Any) -> bool:
    return isinstance(targets, torch.Tensor) and not (targets.is_floating_point() or targets.is_complex())


def _classifies(outputs: Any, targets: Any) -> bool:
    if not (isinstance(outputs, torch.Tensor) and _are_labels(targets) and outputs.ndim > 1 and outputs.shape[1] > 1):
        return False
    return bool(targets.shape == (outputs.shape[0], *outputs.shape[2:]))
