"""The convolution stack that the tiling benchmarks train."""

from torch import nn


def build():
    """Six 3x3 convolutions of 16 channels with ReLU. Each channel's mean is the score of a class."""
    layers = [layer for _ in range(6) for layer in (nn.Conv2d(16, 16, 3, padding=1), nn.ReLU())]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
