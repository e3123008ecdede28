"""Runs an experiment through `hpcpar submit --local`, with one thread for each rank."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import h5py
import yaml


def run(experiment, options=(), variables=None, before=None):
    """The run's attributes and its tables. `before` is called in the new process, and its limits reach the ranks."""
    with tempfile.TemporaryDirectory() as folder:
        path, out = Path(folder, "exp.yaml"), Path(folder, "run")
        path.write_text(
            yaml.safe_dump({"name": "benchmark", "workdir": str(Path(__file__).parent.resolve()), **experiment})
        )
        command = [sys.executable, "-m", "hpcpar", "submit", path, "--local", "--no-check", "--out", out, *options]
        environment = {**os.environ, "OMP_NUM_THREADS": "1", **(variables or {})}
        subprocess.run(command, env=environment, preexec_fn=before, stdout=subprocess.DEVNULL)
        with h5py.File(out / "metrics.h5") as file:
            return dict(file.attrs), {name: {key: group[key][:] for key in group} for name, group in file.items()}


def job(name):
    """A shipped experiment."""
    return yaml.safe_load((Path(__file__).parent.parent / "jobs" / f"{name}.yaml").read_text())


def changing(changes):
    """The options that set these dotted keys."""
    return [word for key, value in changes.items() for word in ("--set", f"{key}={json.dumps(value)}")]


def spread(values, form=".2f"):
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"
