"""`submit --wait`: follows a queued job from the login node, through its journal."""

from __future__ import annotations

import time

from hpcpar.launch import slurm
from hpcpar.results.history import FINAL_STATES, History
from hpcpar.results.journal import Journal
from hpcpar.results.progress import Display
from hpcpar.results.recorder import Recorder
from hpcpar.results.run_directory import RunDirectory, tail

_READ_EVERY = 0.25
_ASK_EVERY = 2.0, 30.0  # at first and at most: a scheduler serves a whole centre


def wait_for(run: RunDirectory, job_id: str, display: Display) -> History:
    journal, history = Journal(run.journal), History()
    started = asked = time.monotonic()
    seen = False
    # The supervisor's last act is to publish, so the journal's end alone does not mean that the files are ready.
    while True:
        history.apply(journal.read_new())
        display.update(history)
        now = time.monotonic()
        pause = min(_ASK_EVERY[0] + (now - started) / 20, _ASK_EVERY[1])
        if now - asked > (2 * _READ_EVERY if history.state in FINAL_STATES else pause):
            asked = now
            state = slurm.job_state(job_id)
            # A job that squeue has never shown may be queued on another cluster. Then only its journal can tell.
            forgotten = state == slurm.FORGOTTEN and (seen or history.state in FINAL_STATES)
            if state and (state in slurm.ENDED or forgotten):
                return _settle(run, job_id, state)
            seen = seen or state not in (None, slurm.FORGOTTEN)
        time.sleep(_READ_EVERY)


def _settle(run: RunDirectory, job_id: str, ended: str) -> History:
    """Record the end of a job that could not record it itself: it never started, or it was killed outright."""
    recorder = Recorder(run)
    if recorder.history.state in ("pending", "running"):
        state = "cancelled" if ended == "CANCELLED" else "failed"
        recorder.end(state, ended.lower(), f"Slurm ended job {job_id} as {ended}.{tail(run.job_log)}")
    return recorder.history
