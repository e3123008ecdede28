"""Runs an experiment through `hpcpar submit --local`, with one thread for each rank."""

import os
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
