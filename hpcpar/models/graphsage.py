"""GraphSAGE (Hamilton et al., arXiv 1706.02216) with the mean aggregator, on sampled neighbourhoods.

Each layer uses up the first block, and passes the others on with its output; so the model is a `Sequential`.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import nn
from torch.nn import functional as F

from hpcpar.models.arguments import require_counts, require_dropout

Neighbourhood = tuple[torch.Tensor, Sequence[torch.Tensor]]


def graphsage(
    input_shape: Sequence[int] = (767,), num_classes: int = 10, hops: int = 2, width: int = 128, dropout: float = 0.5
) -> nn.Sequential:
    require_counts(hops=hops, width=width)
    require_dropout(dropout)
    widths = [input_shape[0], *[width] * (hops - 1), num_classes]
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for number in range(1, hops + 1):
        layers[f"sage{number}"] = _Layer(widths[number - 1], widths[number], dropout, last=number == hops)
    return nn.Sequential(layers)


class _Layer(nn.Module):
    def __init__(self, inputs: int, outputs: int, dropout: float, last: bool) -> None:
        super().__init__()
        self.own = nn.Linear(inputs, outputs)
        self.neighbours = nn.Linear(inputs, outputs, bias=False)
        self.activation = None if last else nn.Sequential(nn.ReLU(), nn.Dropout(dropout))

    def forward(self, inputs: Neighbourhood) -> Neighbourhood | torch.Tensor:
        h, blocks = inputs
        h = self.own(h[: len(blocks[0])]) + self.neighbours(_mean_of_neighbours(h, blocks[0]))
        return h if self.activation is None else (self.activation(h), blocks[1:])


def _mean_of_neighbours(h: torch.Tensor, block: torch.Tensor) -> torch.Tensor:
    """Zero for a node that has none."""
    present = (block >= 0).to(h.dtype)
    # Indexing would hold every neighbour's row at once: targets x fanout x width.
    total = F.embedding_bag(block.clamp(min=0), h, mode="sum", per_sample_weights=present)
    return total / present.sum(1, keepdim=True).clamp(min=1)
