"""`hpcpar resume`: goes on with a run from its newest checkpoint, perhaps elsewhere and in another layout."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hpcpar.config.changes import unmeant_changes
from hpcpar.config.errors import InputError
from hpcpar.config.experiment import read_experiment
from hpcpar.launch import slurm, submission
from hpcpar.launch.job import Job
from hpcpar.launch.ownership import owning
from hpcpar.results import checkpoints
from hpcpar.results.history import History
from hpcpar.results.journal import Journal
from hpcpar.results.progress import Display
from hpcpar.results.recorder import Recorder
from hpcpar.results.run_directory import RunDirectory


class Resumption:
    def __init__(
        self, path: Path, site: str | None, overrides: Sequence[str], account: str | None, meant: Sequence[str]
    ) -> None:
        self.run = run = RunDirectory.open(path)
        self.history = History()
        self.history.apply(Journal(run.journal).read_new())
        self._old = read_experiment(run.experiment)[0]
        self.job = job = Job.read(
            run.experiment, site or run.site, [*self._moved_paths(), *map(_from_here, overrides)], account
        )
        self._has_checkpoint = bool(checkpoints.newest_first(run.checkpoints))
        with job.document.locating():
            batch_norm = self.history.attributes.get("batch_norm", False)
            if self._has_checkpoint and (
                problems := list(unmeant_changes(self._old, job.experiment, batch_norm, meant))
            ):
                raise InputError.of(problems)
            if job.experiment.train.epochs < (begun := self._epochs_begun()):
                raise InputError(f"The run has begun {begun} epochs already. Use at least that many.", "train.epochs")
        self._data_may_differ = any(key.partition(".")[0] == "data" for key in meant)

    @property
    def finished(self) -> bool:
        return self.history.state == "completed" and self.job.experiment.train.epochs == self._old.train.epochs

    @property
    def job_to_check(self) -> Job:
        """The weights that the run started from are no longer needed, and may be gone."""
        experiment = self.job.experiment
        return (
            replace(self.job, experiment=experiment.changed({"init_from": None})) if self._has_checkpoint else self.job
        )

    def submit(self, out: Path | None, wait: bool, check: bool, display: Display) -> bool:
        """With `out`, the run goes on in a copy. Returns False if it is known to have failed."""
        if not out:
            self._require_no_job()
        RunDirectory.require_free(out)
        submission.get_ready(self.job_to_check, check, display)
        self._explain(display)
        run = self._copy(out) if out else self.run
        with owning(run, submitting=True) as ownership:
            if not out:
                self._require_no_job()  # another resume may have queued one during the check
            self.job.write(run, recorder := Recorder(run, ownership.scratch))
            if self._data_may_differ:
                recorder.describe(train_samples=0)
            run.job_id.unlink(missing_ok=True)
            try:
                queued = submission.queue(self.job, run, display)
            except slurm.RefusedError as error:
                recorder.end("interrupted", "refused", str(error))
                raise
        return submission.start(self.job, run, wait, display, queued)

    def _epochs_begun(self) -> int:
        """By the newest checkpoint."""
        for checkpoint in checkpoints.newest_first(self.run.checkpoints):
            with contextlib.suppress(checkpoints.DamagedError):
                manifest = checkpoints.read_manifest(checkpoint)
                return int(manifest["epoch"] + (manifest["samples"] > 0))
        return 0

    def _explain(self, display: Display) -> None:
        new = self.job.experiment
        if not self._has_checkpoint and self.history.state == "completed":
            message = "This run kept no checkpoint, and would start from the beginning. Start a new one with init_from."
            raise InputError(message, place=str(self.run.path))
        if not self._has_checkpoint:
            display.say("The run has no checkpoint, so it starts from the beginning.")
        elif new.train.epochs != self._old.train.epochs and new.optimizer.lr_schedule:
            display.say(f"The learning rate now follows its schedule as laid out over {new.train.epochs} epochs.")

    def _require_no_job(self) -> None:
        """A job that waits in the queue does not own the run yet, but will."""
        known = dict.fromkeys(
            [*self.run.job_ids(), *filter(None, self.history.columns["attempts"]["slurm_job_id"][-1:])]
        )
        if str(self.run.path) == self.history.attributes["path"]:
            over = (None, slurm.FORGOTTEN, "COMPLETING", *slurm.ENDED)
            if queued := " ".join(job_id for job_id in known if slurm.job_state(job_id) not in over):
                message = f"This run is still in Slurm's queue. Wait for it, or end it first with: scancel {queued}"
                raise InputError(message, place=str(self.run.path))

    def _moved_paths(self) -> list[str]:
        """Overrides for the folders that are gone, but lie as they did relative to the run: they moved with it."""
        was, paths = self.history.attributes["path"], {"workdir": self._old.workdir, "data.root": self._old.data.root}
        moved = {
            key: os.path.normpath(self.run.path / os.path.relpath(path, was))
            for key, path in paths.items()
            if path and not path.exists()
        }
        return [f"{key}={_quoted(path)}" for key, path in moved.items() if os.path.exists(path)]

    def _copy(self, out: Path) -> RunDirectory:
        with owning(self.run):  # so that it does not change under the copying
            run = RunDirectory.create(self._old.name, out)
            skipped = shutil.ignore_patterns(self.run.owners.name, self.run.job_id.name)
            shutil.copytree(self.run.path, run.path, symlinks=True, ignore=skipped, dirs_exist_ok=True)
        return run


def _from_here(assignment: str) -> str:
    """A relative `workdir` starts where the user is, not in the run directory that holds the experiment."""
    key, _, value = assignment.partition("=")
    is_plain = key.strip() == "workdir" and not value.startswith(("~", "$", "'", '"'))
    return f"workdir={_quoted(os.path.abspath(value))}" if is_plain else assignment


def _quoted(path: str) -> str:
    return json.dumps(path.replace("$", "$$"), ensure_ascii=False)
