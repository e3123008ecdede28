"""`init_from`: a new run starts from saved weights."""

from __future__ import annotations

import pickle
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hpcpar.config.errors import InputError
from hpcpar.results.checkpoints import MANIFEST
from hpcpar.results.run_directory import RunDirectory

_KEY = "init_from"


def load_initial_weights(model: nn.Module, path: Path) -> None:
    try:
        model.load_state_dict(_read(path))
    except (RuntimeError, TypeError) as error:
        reasons = " ".join(line.strip() for line in str(error).splitlines()[:4])[:600]
        raise InputError(f"{path} does not fit the model. {reasons}", _KEY) from None


def _read(path: Path) -> Any:
    if (path / MANIFEST).exists():
        from hpcpar.training import storage  # torch's checkpoints are slow to import

        if damage := storage.find_damage(path):
            raise InputError(f"{path} is damaged: {damage}. Name another checkpoint.", _KEY)
        stored = storage.Stored(path)
        values = stored.read([key for key in stored.keys if key.startswith("model.")])
        return {key.removeprefix("model."): value for key, value in values.items()}
    file = RunDirectory(path).model if path.is_dir() else path
    if not file.is_file():
        raise InputError(f"There is no {file}. Name a state_dict, a completed run, or a checkpoint's folder.", _KEY)
    try:
        return torch.load(file, map_location="cpu", weights_only=True)
    except (OSError, EOFError, RuntimeError, KeyError, IndexError, pickle.UnpicklingError):
        message = f"{file} is not a state_dict. Save one with torch.save(model.state_dict(), ...)."
        raise InputError(message, _KEY) from None
