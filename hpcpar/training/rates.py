"""`optimizer.lr_schedule`. The learning rate follows from the number of the step, so it is the same in every layout."""

from __future__ import annotations

import inspect
import math
import warnings
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from hpcpar.config import imports
from hpcpar.config.errors import InputError
from hpcpar.config.experiment import LrSchedule
from hpcpar.config.schema import Section, validate_part
from hpcpar.config.values import Count, Whole

_KEY = "optimizer.lr_schedule"

Fraction = Annotated[float, Field(ge=0, le=1)]


class _OneCycle(Section):
    rise: Annotated[float, Field(gt=0, le=0.5)] = 0.3  # the part of the run that it rises for, and falls for
    least: Fraction = 0.01

    def factor(self, step: int, steps: int, steps_per_epoch: int) -> float:
        return float(
            np.interp(step / max(steps - 1, 1), [0, self.rise, 1 - self.rise, 1], [self.least, 1, 1, self.least])
        )


class _Cosine(Section):
    warmup: Whole = 0
    least: Fraction = 0.0

    def factor(self, step: int, steps: int, steps_per_epoch: int) -> float:
        if step < self.warmup:
            return (step + 1) / self.warmup
        angle = math.pi * (step - self.warmup) / max(steps - self.warmup, 1)
        return self.least + (1 - self.least) * (1 + math.cos(angle)) / 2


class _Step(Section):
    epochs: Count
    by: Annotated[float, Field(gt=0)] = 0.1

    def factor(self, step: int, steps: int, steps_per_epoch: int) -> float:
        return self.by ** (step // steps_per_epoch // self.epochs)


_BUILT_IN: dict[str, Any] = {"one_cycle": _OneCycle, "cosine": _Cosine, "step": _Step}


class Rates:
    def __init__(
        self, chosen: LrSchedule | None, optimizer: torch.optim.Optimizer, epochs: int, steps_per_epoch: int
    ) -> None:
        self._scheduler: LRScheduler | None = None
        self._unit = steps_per_epoch if chosen and chosen.unit == "epoch" else 1
        self._taken = 0
        steps = epochs * steps_per_epoch
        if chosen and chosen.name in _BUILT_IN:
            if chosen.unit:
                raise InputError("This is for a schedule of your own. Remove it.", f"{_KEY}.unit")
            curve = validate_part(_BUILT_IN[chosen.name], chosen.args, f"{_KEY}.args")
            self._scheduler = LambdaLR(optimizer, lambda step: curve.factor(step, steps, steps_per_epoch))
        elif chosen:
            self._scheduler = _own(chosen, optimizer, steps // self._unit)

    def go_to(self, step: int) -> None:
        while self._scheduler and self._taken < step // self._unit:
            self._taken += 1
            with warnings.catch_warnings():  # that the optimiser has not stepped, as after a resume or an overflow
                warnings.simplefilter("ignore", UserWarning)
                self._scheduler.step()


def _own(chosen: LrSchedule, optimizer: torch.optim.Optimizer, steps: int) -> LRScheduler:
    factory, arguments = imports.resolve(chosen.name, _KEY), dict(chosen.args)
    if "total_steps" in inspect.signature(factory).parameters:
        arguments.setdefault("total_steps", steps)
    scheduler = imports.call(factory, _KEY, optimizer, **arguments)
    if not isinstance(scheduler, LRScheduler) or isinstance(scheduler, ReduceLROnPlateau):
        message = f"This gave a {type(scheduler).__name__}. Return one of torch's schedulers that needs no metric."
        raise InputError(message, f"{_KEY}.name")
    return scheduler
