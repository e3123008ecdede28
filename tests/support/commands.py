"""The `hpcpar` command as a user runs it, and what it leaves behind."""

import os
import subprocess
import sys
import time
from pathlib import Path

import h5py
import psutil
from typer.testing import CliRunner

from hpcpar.cli.app import app

ROOT = Path(__file__).parent.parent.parent
HPCPAR = [sys.executable, "-m", "hpcpar"]


def hpcpar(*arguments, cwd=None, env=None, status=0):
    command = [*HPCPAR, *map(str, arguments)]
    result = subprocess.run(command, cwd=cwd, env={**os.environ, **(env or {})}, capture_output=True, text=True)
    assert result.returncode == status, f"exit {result.returncode}\n{result.stdout}\n{result.stderr}"
    return result


def read_metrics(run):
    """The attributes, and each table as a dict of lists."""
    with h5py.File(run / "metrics.h5") as file:
        tables = {
            name: {
                key: (column.asstr() if column.dtype == object else column)[:].tolist() for key, column in group.items()
            }
            for name, group in file.items()
        }
        return dict(file.attrs), tables


def wait_until(condition, seconds=120):
    started = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - started
        assert waited < seconds, "timed out"
        time.sleep(min(0.1 + waited / 10, 0.5))
    return result


def survivors(folder):
    """Which of the ranks that `lab.Saboteur` noted are still running."""
    alive = []
    for note in folder.glob("*.pid"):
        try:
            if psutil.Process(int(note.stem)).status() != psutil.STATUS_ZOMBIE:
                alive.append(int(note.stem))
        except psutil.NoSuchProcess:
            pass
    return alive


def invoke(*arguments, status=0):
    """The same in this process, which is much quicker. Returns what it printed."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output
