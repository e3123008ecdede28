"""`submit --wait`: follows a queued job from the login node, through its journal."""

from __future__ import annotations

import time

from hpcpar.launch import slurm
from hpcpar.launch.ownership import is_owned, owning
from hpcpar.results.history import FINAL_STATES, History
from hpcpar.results.journal import Journal
from hpcpar.results.progress import Display
from hpcpar.results.recorder import Recorder
from hpcpar.results.run_directory import RunDirectory, tail

_READ_EVERY = 0.25
_ASK_EVERY = 2.0, 30.0  # at first and at most: a scheduler serves a whole centre


def wait_for(run: RunDirectory, job_ids: list[str], display: Display, journal: Journal, history: History) -> History:
    """`journal` has been read into `history` up to the submission."""
    started = asked = time.monotonic()
    seen, ended_before = False, False
    display.update(history)
    while True:
        history.apply(journal.read_new())
        display.update(history)
        # The supervisor's last act is to publish, so the journal's end alone does not mean that the files are ready.
        if history.state in FINAL_STATES and not is_owned(run):
            history.apply(journal.read_new())
            return history
        now = time.monotonic()
        if now - asked > min(_ASK_EVERY[0] + (now - started) / 20, _ASK_EVERY[1]):
            asked, states = now, []
            for job_id in job_ids:  # of a chain, up to the first that has not ended
                states.append(slurm.job_state(job_id))
                if states[-1] not in (*slurm.ENDED, slurm.FORGOTTEN):
                    break
            # A job that squeue has never shown may be queued on another cluster. Then only its journal can tell.
            seen = seen or any(state not in (None, slurm.FORGOTTEN) for state in states)
            ended = seen and states[-1] in (*slurm.ENDED, slurm.FORGOTTEN)
            if ended and ended_before:  # a job that is being requeued may show as ended for a moment
                return _settle(run, job_ids[-1], str(states[-1]))
            ended_before = ended
        time.sleep(_READ_EVERY)


def _settle(run: RunDirectory, job_id: str, ended: str) -> History:
    """Record the end of a job that could not record it itself: it never started, or it was killed outright."""
    with owning(run) as ownership:
        recorder = Recorder(run, ownership.scratch)
        state = recorder.history.state
        if state in ("pending", "running") or (state == "interrupted" and ended == "CANCELLED"):
            state = {"CANCELLED": "cancelled", "FAILED": "failed"}.get(ended, "interrupted")
            recorder.end(state, ended.lower(), f"Slurm ended job {job_id} as {ended}.{tail(run.job_log)}", late=True)
        return recorder.history
