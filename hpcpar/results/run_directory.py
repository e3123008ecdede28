"""The files of one run."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import time
from pathlib import Path

from hpcpar.config.errors import InputError

_TAKEN = "This already exists, and a run is never overwritten. Pass another --out."


def slug(name: str) -> str:
    """A run's name made safe for a folder and for Slurm's queue."""
    return re.sub(r"[^\w.+-]+", "_", name).strip("._-")[:60] or "run"


def default_path(name: str) -> Path:
    return Path("runs") / f"{slug(name)}-{time.strftime('%Y%m%d-%H%M%S')}"


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = Path(os.path.realpath(os.path.expanduser(path)))
        self.experiment = self.path / "experiment.yaml"
        self.site = self.path / "site.yaml"
        self.script = self.path / "job.sbatch"
        self.job_id = self.path / "job.id"
        self.journal = self.path / "journal.jsonl"
        self.metrics = self.path / "metrics.h5"
        self.model = self.path / "model.pt"
        self.checkpoints = self.path / "checkpoints"
        self.logs = self.path / "logs"
        self.job_log = self.logs / "job.log"
        self.launcher_log = self.logs / "launcher.log"
        self._owner = self.path / ".owner"

    def rank_log(self, rank: int) -> Path:
        return self.logs / f"rank-{rank}.log"

    @classmethod
    def create(cls, name: str, out: Path | None) -> RunDirectory:
        """Make a new run directory at `out`, or else under `runs/`. Nothing that exists is ever reused."""
        first = out or default_path(name)
        numbered = () if out else (first.with_name(f"{first.name}-{n}") for n in itertools.count(2))
        for path in itertools.chain([first], numbered):
            run = cls(path)
            if not str(run.path).isprintable():
                raise InputError("Slurm cannot take a path with control characters.", place=f"--out {str(path)!r}")
            try:
                if run._reserve():
                    return run
            except OSError as error:
                message = f"Cannot make this folder: {error.strerror}. Pass another --out."
                raise InputError(message, place=str(path)) from None
        raise InputError(_TAKEN, place=str(out))

    @staticmethod
    def require_free(out: Path | None) -> None:
        """Refuse now what `create` would refuse later, after downloads and checks."""
        with contextlib.suppress(OSError):  # `create` explains those
            if out and (path := RunDirectory(out).path).exists() and (not path.is_dir() or any(path.iterdir())):
                raise InputError(_TAKEN, place=str(out))

    def _reserve(self) -> bool:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            if any(self.path.iterdir()):
                return False
            self.logs.mkdir()  # of two submissions that race for an empty folder, only one gets past this line
        except FileExistsError:
            return False
        self.checkpoints.mkdir()
        return True

    def discard(self) -> None:
        """Undo `create` for a job that Slurm refused, so that the same command can be tried again."""
        for file in (self.experiment, self.site, self.script, self.journal, self.metrics):
            file.unlink(missing_ok=True)
        for folder in (self.logs, self.checkpoints, self.path):
            with contextlib.suppress(OSError):
                folder.rmdir()

    def claim(self, job: str) -> bool:
        """Tie the run to one job for good. That job may start again, as it does when Slurm requeues it."""
        try:
            self._owner.mkdir()
        except FileExistsError:
            return (self._owner / job).exists()
        (self._owner / job).touch()
        return True


def tail(log: Path, lines: int = 15) -> str:
    """The end of a log under its name, to go below an error; nothing if the log is empty."""
    try:
        with log.open("rb") as file:
            file.seek(max(log.stat().st_size - 200 * lines, 0))
            last = file.read().decode(errors="replace").strip().splitlines()[-lines:]
    except OSError:
        return ""
    return "\n    ".join([f"\nThe end of {log.name}:", *last]) if last else ""
