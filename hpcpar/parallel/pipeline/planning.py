"""Chooses the cuts, from `parallel.pipeline.split`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx, nn
from torch.utils._pytree import tree_leaves

from hpcpar.config.errors import InputError
from hpcpar.config.experiment import Split
from hpcpar.parallel.pipeline.splitting import KEY, Layers
from hpcpar.runtime.meta import meta_batch, meta_module

_FLOPS_PER_ELEMENT = 20  # what writing one element of an output costs, beside the arithmetic that makes it


def named_cuts(model: nn.Module, split: Split, stages: int) -> list[str]:
    """The cuts that the user spelt out; none for `auto` and `even`."""
    if isinstance(split, str):
        return []
    if isinstance(split[0], str):
        return [str(name) for name in split[len(split) - stages + 1 :]]
    counts, children = [int(count) for count in split], list(model._modules)
    if sum(counts) != len(children):
        raise InputError(
            f"These counts add up to {sum(counts)} layers, but the model has {len(children)}: {', '.join(children)}.",
            KEY,
        )
    return [children[start] for start in itertools.accumulate(counts[:-1])]


def choose_cuts(layers: Layers, split: Split, ranks: Sequence[int], example: Any) -> list[str]:
    """Cuts for stages of so many ranks each: with equal numbers of layers (`even`) or of operations (`auto`)."""
    candidates = layers.candidates(learning=True)
    if len(candidates) + 1 < len(ranks):
        candidates = layers.candidates(learning=False)
    if len(candidates) + 1 < len(ranks):
        raise InputError(
            f"This model can be cut into at most {len(candidates) + 1} stages. Use no more, or name modules "
            "inside its layers in parallel.pipeline.split.",
            "parallel.pipeline.stages",
        )
    if split == "even":
        return [candidates[stage * (len(candidates) + 1) // len(ranks) - 1] for stage in range(1, len(ranks))]
    work = _estimate_work(layers, example)
    costs = [sum(work.get(node.name, 1.0) for node in nodes) for nodes in layers.divide(candidates, training=True)]
    return [candidates[start - 1] for start in balance(costs, ranks)]


def balance(costs: Sequence[float], ranks: Sequence[int]) -> list[int]:
    """Where each stage but the first begins, so that the largest cost for a rank is least. No stage is empty."""
    total = [0.0, *itertools.accumulate(costs)]
    # best[end]: the least worst cost of giving costs[:end] to the stages so far, and the starts that achieve it
    best: list[tuple[float, list[int]]] = [(0.0, []), *[(math.inf, [])] * len(costs)]
    for count in ranks:
        previous, best = best, [(math.inf, [])]
        for end in range(1, len(total)):
            worst, start = min((max(previous[at][0], (total[end] - total[at]) / count), at) for at in range(end))
            best.append((worst, [*previous[start][1], start]))
    return best[-1][1][1:]


def _estimate_work(layers: Layers, example: Any) -> dict[str, float]:
    """Each node's operations, counted on the meta device. Empty for a model that cannot run there."""
    from torch.utils.flop_counter import FlopCounterMode

    work: dict[str, float] = {}

    class Counter(fx.Interpreter):
        def run_node(self, n: fx.Node) -> Any:
            with FlopCounterMode(display=False) as flops:
                result = super().run_node(n)
            elements = sum(leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
            work[n.name] = flops.get_total_flops() + _FLOPS_PER_ELEMENT * elements
            return result

    try:
        with torch.device("meta"), torch.no_grad():
            Counter(meta_module(layers.holder).train(), graph=layers.graphs[True]).run(meta_batch(example))
    except Exception:
        return {}
    return work
