"""Models and data that the check must judge rightly."""

import lab
import torch
from torch import nn


def one_size():
    return nn.Sequential(nn.AvgPool2d(100), nn.Flatten(), nn.Linear(3 * 6, 4))


def wide(width=8, layers=2, inputs=3 * 19 * 17):
    hidden = [nn.Linear(width, width) for _ in range(layers)]
    return nn.Sequential(nn.Flatten(), nn.Linear(inputs, width), *hidden, nn.Linear(width, 4))


def convolutions(width=16, layers=4):
    hidden = [layer for _ in range(layers) for layer in (nn.Conv2d(width, width, 3, padding=1), nn.ReLU())]
    ending = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 4)
    return nn.Sequential(nn.Conv2d(3, width, 3, padding=1), *hidden, *ending)


def choosy(**arguments):
    return nn.Sequential(lab._Choice(), wide(**arguments))


def lazy():
    return nn.Sequential(nn.LazyConv2d(4, 3), nn.LazyBatchNorm2d(), nn.Flatten(), nn.LazyLinear(4))


def reads_its_weights():
    model = wide()
    model[1].bias.data.fill_(model[1].weight.std().item())
    return model


class OnGpu(nn.Sequential):
    def __init__(self):
        super().__init__(wide())

    def forward(self, x):
        assert x.is_cuda, "this kernel takes CUDA tensors"
        return super().forward(x)


class EightAtATime(nn.Sequential):
    def __init__(self):
        super().__init__(wide())

    def forward(self, x):
        return super().forward(x.view(8, -1))


class Bytes(lab.Images):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return image.to(torch.uint8), label


class Unlabelled(lab.Images):
    def __getitem__(self, index):
        return super().__getitem__(index)[0], torch.tensor(255 if index % 2 else 1)


def three_numbers(outputs, targets):
    return outputs.sum(), outputs.sum(), outputs.sum()


def median_error(outputs, targets):
    return float(outputs.median())


def built_on_a_gpu():
    return wide().cuda()
