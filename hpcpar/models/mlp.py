"""A multilayer perceptron, with 36,749,322 parameters for Amazon Computers."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import nn

from hpcpar.models.arguments import require_counts, require_dropout


def mlp(
    input_shape: Sequence[int] = (767,),
    num_classes: int = 10,
    width: int = 4096,
    depth: int = 3,
    dropout: float = 0.5,
    branches: int = 1,
) -> nn.Module:
    """`depth` counts the hidden layers of each branch."""
    require_counts(width=width, depth=depth, branches=branches)
    require_dropout(dropout)
    stacks = [_hidden(math.prod(input_shape), width, depth, dropout) for _ in range(branches)]
    head = nn.Linear(branches * width, num_classes)
    if branches > 1:
        return _Branched([nn.Sequential(stack) for stack in stacks], head)
    return nn.Sequential(OrderedDict(flatten=nn.Flatten(), **stacks[0], head=head))


class _Branched(nn.Module):
    """Every branch reads the input, and the head reads them all."""

    def __init__(self, branches: Sequence[nn.Module], head: nn.Module) -> None:
        super().__init__()
        self.branches = nn.ModuleList(branches)
        self.head = head

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x.flatten(1)
        return self.head(torch.cat([branch(x) for branch in self.branches], 1))


def _hidden(inputs: int, width: int, depth: int, dropout: float) -> OrderedDict[str, nn.Module]:
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for number in range(1, depth + 1):
        layers[f"fc{number}"] = nn.Linear(inputs if number == 1 else width, width)
        layers[f"relu{number}"] = nn.ReLU()
        layers[f"dropout{number}"] = nn.Dropout(dropout)
    return layers
