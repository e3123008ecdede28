"""The ranks' part of `hpcpar verify`: one batch's gradients in the layout, against plain PyTorch in one process."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from hpcpar.config.experiment import Experiment
from hpcpar.config.layout import Layout
from hpcpar.data.order import epoch_order
from hpcpar.runtime.world import World
from hpcpar.training import components
from hpcpar.training.compose import compose
from hpcpar.training.objective import takes_labels
from hpcpar.training.precision import Precision
from hpcpar.training.reporting import Send
from hpcpar.training.weights import collect_weights

_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout)


def verify(experiment: Experiment, world: World, send: Send) -> None:
    layout, trainer = Layout.of(experiment.parallel), compose(experiment, world, send)
    with _without_dropout(trainer.holding.model.train()):
        trainer.compute_gradients(next(trainer.feed.portions("train", epoch=0)))
    found = collect_weights(trainer.holding, layout, world, gradients=True)
    untiled = {name for name, stages in trainer.holding.owners.items() if not layout.grids[stages[0]]}
    if found is not None:
        model, random = _one_process(
            trainer.feed.experiment, layout, set() if experiment.train.sync_batchnorm else untiled
        )
        send("attributes", values={"verification": json.dumps({"groups": _compare(found, model), "random": random})})


def _one_process(experiment: Experiment, layout: Layout, untiled: set[str]) -> tuple[nn.Module, bool]:
    """A fresh model with the gradients of the first batch, and whether computing them drew random numbers."""
    precision, train = Precision("fp64", torch.device("cpu")), components.open_data(experiment)["train"]
    model = components.build_model(experiment, train, train.example()[0], precision.dtype).train()
    criterion = components.build_criterion(experiment.loss)
    if isinstance(criterion, nn.Module):
        criterion.double()
    for name, module in model.named_modules():
        # The one stated exception that shows in a single step: a local replica's BatchNorm sees only its own samples.
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and {f"{name}.weight", f"{name}.running_mean"} & untiled:
            module.forward = partial(_in_parts, module.forward, layout.local_replicas)  # type: ignore[method-assign]

    batch = experiment.train.batch_size
    positions = epoch_order(len(train), experiment.seed, 0, experiment.data.shuffle)[:batch]
    sharers = 1 if experiment.train.sync_batchnorm else layout.replicas
    size = math.ceil(batch / (sharers * experiment.microbatches * experiment.train.accumulate))
    inputs = [precision.place(train.read(positions[at : at + size], 0).inputs) for at in range(0, len(positions), size)]
    targets = precision.place(train.read_targets(positions, 0).targets)
    before = torch.get_rng_state()
    with _without_dropout(model):
        parts = [model(each) for each in inputs]
        outputs = tree_map(lambda *each: torch.cat(each) if torch.is_tensor(each[0]) else each[0], *parts)
        are_labels = takes_labels(criterion) and not targets.is_floating_point()
        criterion(outputs, targets.long() if are_labels else targets).backward()
    return model, not torch.equal(before, torch.get_rng_state())


def _compare(found: dict[str, torch.Tensor | None], model: nn.Module) -> list[dict[str, Any]]:
    """For each child of the model: its largest gradient, its largest error, and the parameter that has that error."""
    groups: dict[str, dict[str, Any]] = {}
    for name, parameter in model.named_parameters():
        ours, theirs = (
            torch.zeros_like(parameter) if g is None else g.to_dense() for g in (found[name], parameter.grad)
        )
        if parameter.requires_grad and parameter.numel():
            child = name.partition(".")[0]
            group = groups.setdefault(child, {"group": child, "gradient": 0.0, "error": -1.0})
            group["gradient"] = max(group["gradient"], float(theirs.abs().max()))
            if (error := float((ours - theirs).abs().nan_to_num(math.inf).max())) > group["error"]:
                group.update(error=error, parameter=name)
    return list(groups.values())


def _in_parts(forward: Any, parts: int, x: torch.Tensor) -> torch.Tensor:
    return torch.cat([forward(part) for part in x.tensor_split(parts) if len(part)])


@contextmanager
def _without_dropout(model: nn.Module) -> Iterator[None]:
    """Masks depend on the layout, so dropout and stochastic depth are switched off on both sides."""

    class Skip(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if func is F.scaled_dot_product_attention:
                args, kwargs = (*args[:4], 0.0, *args[5:]) if len(args) > 4 else args, dict(kwargs or {})
                kwargs.pop("dropout_p", None)
            return args[0] if func in _DROPOUTS else func(*args, **(kwargs or {}))

    for module in model.modules():
        if type(module).__name__ in ("StochasticDepth", "DropPath"):  # torchvision's and timm's
            module.eval()
        elif isinstance(module, nn.MultiheadAttention | nn.RNNBase):
            module.dropout = 0.0
    with Skip():
        yield
