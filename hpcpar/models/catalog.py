"""The built-in models: ours, and torchvision's classifiers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from hpcpar.config.errors import InputError, suggest
from hpcpar.config.imports import is_import_path
from hpcpar.models.amoebanet import amoebanet_d
from hpcpar.models.lenet import lenet
from hpcpar.models.unet import UNet

# Each takes `input_shape`, of one sample, and `num_classes`.
OURS: dict[str, Callable[..., nn.Module]] = {"amoebanet_d": amoebanet_d, "lenet": lenet, "unet": UNet}


def takes_only_rgb(name: str) -> bool:
    return name not in OURS and not is_import_path(name)


def look_up(name: str, input_shape: tuple[int, ...]) -> tuple[Callable[..., nn.Module], dict[str, Any]]:
    """A model's factory, and the arguments that fit it to the samples."""
    if name in OURS:
        return OURS[name], {"input_shape": input_shape}
    from torchvision import models  # takes seconds

    if name not in (classifiers := models.list_models(models)):
        advice = suggest(name, [*OURS, *classifiers])
        raise InputError(f"{name!r} is not built in. {advice} Your own is module:factory.", "model.name")
    arguments: dict[str, Any] = {}
    if name.startswith("vit_"):
        arguments = {"image_size": input_shape[-1]}
    elif name in ("googlenet", "inception_v3"):
        arguments = {"aux_logits": False, "init_weights": True}  # auxiliary outputs need a loss of their own
    return models.get_model_builder(name), arguments
