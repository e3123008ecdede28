"""Datasets with the labels that a test asks for."""

import random

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

from support.lab import Images


class Labelled(Images):
    def __init__(self, labels):
        super().__init__(len(labels))
        self.labels = labels

    def __getitem__(self, index):
        return self.images[index], np.array(self.labels[index])


def tensors(labels):
    return TensorDataset(Images(len(labels)).images, torch.tensor(labels))


def masks(void):
    labels = torch.ones(9, 19, 17, dtype=torch.uint8)
    labels[7, 18, 16] = void
    return TensorDataset(Images(9).images, labels)


def per_pixel():
    return nn.Conv2d(3, 4, 1)


class NeedsValues(nn.Linear):
    def __init__(self):
        super().__init__(3, 4)

    def forward(self, images):
        return super().forward(images.mean((2, 3)) / images.max().item())


class SeldomRandom(Images):
    def __getitem__(self, index):
        return torch.tensor({3: random.random, 5: np.random.normal, 6: torch.rand(()).item}.get(index, float)()), 0
