"""hpcpar's contender is an ordinary job. These are the factories that its experiment names, as any user's could."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from benchmarks.speed import workload
from benchmarks.speed.case import Case
from benchmarks.speed.gate import Gate

_gate = cache(Gate)


def model(address: str, case: dict[str, Any]) -> nn.Module:
    _gate(address, Case(**case))
    return workload.build_model(Case(**case))


def data(case: dict[str, Any]) -> Any:
    return workload.open_data(Case(**case), Path())


def schedule(optimizer: torch.optim.Optimizer, address: str, case: dict[str, Any]) -> LambdaLR:
    """A constant rate. Only a schedule is handed the loop's optimiser, and none of those that the planner times."""
    gate = _gate(address, Case(**case))
    optimizer.register_step_post_hook(lambda *_: gate.after_step())
    return LambdaLR(optimizer, lambda _: 1.0)
