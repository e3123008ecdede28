"""The convolution stack that the tiling benchmarks train."""

from torch import nn


def build():
    """Six 3x3 convolutions of 16 channels with ReLU. Each channel's mean is the score of a class."""
    layers = [layer for _ in range(6) for layer in (nn.Conv2d(16, 16, 3, padding=1), nn.ReLU())]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def group_normed(width=32):
    """Four convolutions with GroupNorm, whose result does not depend on how a batch is shared out."""
    layers = [
        layer
        for channels in (3, width, width, width)
        for layer in (nn.Conv2d(channels, width, 3, padding=1), nn.GroupNorm(8, width), nn.ReLU())
    ]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10))
