"""Tells a mistake in the user's code from code that merely needs values, or a GPU, which the check does not have."""

from __future__ import annotations

import re
import traceback
from pathlib import Path

import numpy as np
import torch

from hpcpar.config.errors import InputError, Problem
from hpcpar.parallel.pipeline.allocations import tensors_in
from hpcpar.parallel.step import MicroBatch
from hpcpar.training import components
from hpcpar.training.checking.rehearsing import Rehearser
from hpcpar.training.objective import Objective, Tally
from hpcpar.training.precision import Precision

_FEW_WEIGHTS, _FEW_INPUTS, _LITTLE_WORK = 3 * 10**7, 2**19, 10**11  # elements, elements, and their product
_NEEDS_VALUES = re.compile(r"meta|fake|data.dependent|data pointer|storage|same device", re.IGNORECASE)
_NEEDS_A_GPU = re.compile(r"cuda|nvidia|gpu|triton|\bhip\b|rocm", re.IGNORECASE)
_NO_GPU = re.compile(r"not compiled with CUDA|no NVIDIA driver|No (CUDA|HIP) GPUs|libcuda\.so|object on a CUDA device")
_OURS = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parent.parent}/")


def require_excusable(error: Exception, rehearser: Rehearser, samples: int) -> None:
    """Raise, if a failure on the meta device would also be one on the nodes."""
    text = str(error)
    if try_for_real(rehearser, samples) or isinstance(error, NotImplementedError):
        return
    if not (_NEEDS_VALUES.search(text) or _NEEDS_A_GPU.search(text)):
        raise InputError.of([blamed(error, rehearser.running)])


def try_for_real(rehearser: Rehearser, samples: int) -> bool:
    """Run a micro-batch of each split through the whole model on the CPU, if that is cheap. Returns whether it was."""
    experiment, subject, key = rehearser.experiment, rehearser.subject, "model"
    (inputs, targets), samples = subject.examples["train"], max(samples, 2 * experiment.train.sync_batchnorm)
    elements = samples * sum(tensor.numel() for tensor in tensors_in(inputs))
    weights = sum(weight.numel() for weight in subject.model.parameters())
    tokens = not any(map(torch.is_floating_point, tensors_in(inputs)))  # each of which meets every weight
    if elements > _FEW_INPUTS or weights > _FEW_WEIGHTS or tokens * elements * weights > _LITTLE_WORK:
        return False
    precision = Precision("fp64" if experiment.train.precision == "fp64" else "fp32", torch.device("cpu"))
    model = components.build_model(experiment, subject.splits["train"], inputs, precision.dtype).cpu()
    objective = Objective(components.build_criterion(experiment.loss), precision, targets, False, tiles=1)
    try:
        for name, split in subject.splits.items():
            key, count = "data", min(samples, len(split))
            batch = split.read(np.arange(count), 0)
            with torch.no_grad() if tokens or name != "train" else torch.enable_grad():
                key = "model"
                outputs = model.train(name == "train")(precision.place(batch.inputs))
                key, rehearser.output_shape = "loss", tuple(getattr(outputs, "shape", ()))
                objective.total(MicroBatch(None, precision.place(batch.targets), count), outputs, Tally())
    except InputError:
        raise
    except Exception as error:
        stray_label = isinstance(error, IndexError) and key == "loss" and objective.by_labels  # it is named later
        if key == "data" or not (stray_label or _NEEDS_A_GPU.search(str(error))):
            raise InputError.of([blamed(error, key)]) from None
    return True


def lacks_a_gpu(error: BaseException) -> bool:
    return bool(_NO_GPU.search(str(error)))


def blamed(error: BaseException, key: str) -> Problem:
    return Problem(f"This raised {in_words(error)}", key)


def in_words(error: BaseException) -> str:
    """With the last lines of the user's own code that led to it."""
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if not frame.filename.startswith((*_OURS, "<")) and frame.name != "__exit__"]
    lines = "".join(traceback.format_list(theirs[-3:]))
    return f"{''.join(traceback.format_exception_only(error)).strip()}\n{lines}".rstrip()
