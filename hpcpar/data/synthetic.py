"""Generated images of any size that a network can learn: each class is a tinted grating, under noise.

A pixel is a function of its sample and its position alone.
"""

from __future__ import annotations

import math

import numpy as np
import torch
from pydantic import Field

from hpcpar.config.schema import Section
from hpcpar.config.values import Count
from hpcpar.data.order import Indices, derive_seed
from hpcpar.data.source import LabelledSource

_NOISE_SIDE = 251  # the noise repeats after so many pixels, from a different start in each sample


class SyntheticArguments(Section):
    samples: Count | None = None
    classes: Count = Field(10, le=100_000)
    channels: Count = 3


class Synthetic(LabelledSource):
    def __init__(self, samples: int, classes: int, shape: tuple[int, ...], seed: int, split: str) -> None:
        self._channels, *self._extent = shape
        shared = np.random.RandomState(derive_seed("synthetic", seed) % 2**32)
        angles = (np.arange(classes) + 0.5) * math.pi / classes
        self._waves = torch.tensor(
            np.stack([np.sin(angles), np.cos(angles)], 1) * shared.uniform(0.5, 1.2, (classes, 1))
        )
        self._tints = torch.tensor(shared.normal(0, 0.4, (classes, self._channels)), dtype=torch.float32)
        self._noise = torch.tensor(shared.normal(0, 0.6, (self._channels, _NOISE_SIDE**2)), dtype=torch.float32)
        draws = np.random.RandomState(derive_seed("synthetic", seed, split) % 2**32).random_sample((samples, 4))
        self._phases = torch.tensor(draws[:, 1] * 2 * math.pi)
        self._offsets = torch.tensor(draws[:, 2:] * _NOISE_SIDE, dtype=torch.int64)
        super().__init__(draws[:, 0] * classes, classes)

    def images(self, indices: Indices) -> torch.Tensor:
        labels, chosen = self.read_targets(indices, 0), torch.from_numpy(indices)
        rows, columns = (torch.arange(length) for length in self._extent)
        down = self._waves[labels, :1] * rows + self._phases[chosen, None]
        across = self._waves[labels, 1:] * columns
        # sin(a + b), from one row and one column of sines
        grating = down.sin().float()[:, :, None] * across.cos().float()[:, None]
        grating += down.cos().float()[:, :, None] * across.sin().float()[:, None]
        noise_rows, noise_columns = (
            (self._offsets[chosen, axis, None] + at) % _NOISE_SIDE for axis, at in enumerate((rows, columns))
        )
        noise = self._noise[:, noise_rows[:, :, None] * _NOISE_SIDE + noise_columns[:, None]]
        return noise.transpose(0, 1).add_(grating[:, None]).add_(self._tints[labels][:, :, None, None])
