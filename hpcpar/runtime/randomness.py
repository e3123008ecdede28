"""The random generators that a model may draw from."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def host_state() -> tuple[Any, ...]:
    """Equal for as long as nothing is drawn on the CPU."""
    return torch.get_rng_state().numpy().tobytes(), random.getstate(), repr(np.random.get_state())


@contextmanager
def rewinding(device: torch.device) -> Iterator[None]:
    """Leave every generator as it was."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
