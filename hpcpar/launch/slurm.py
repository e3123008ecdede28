"""Hands a script to Slurm, and asks Slurm about the job."""

from __future__ import annotations

import contextlib
import io
import math
import os
import re
import shlex
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from hpcpar.config.errors import InputError
from hpcpar.config.site import Site
from hpcpar.config.values import parse_duration

FORGOTTEN = "UNKNOWN"  # as a job is some minutes after it ends
UNANSWERED = "SIGTERM"  # all that is then known of why the job ends
ENDED = {
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
}
_FILTERS = ("SQUEUE_", "SACCT_", "SCANCEL_", "SLURM_TIME_")  # variables that would change an answer
_DEFAULTS = ("account", "partition", "qos", "reservation")  # options that users set once, in their shell
_REPLY_LOST = re.compile(r"timed out|Zero Bytes|Unexpected message|receive failure|Connection reset|unknown reason")
_OF_THIS_JOB = (
    *("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "TMPDIR"),
    *("PMI_", "PMIX_", "OMPI_COMM_WORLD_", "OMPI_MCA_orte_", "OMPI_MCA_ess", "HYDI_", "HPCPAR_RANK", "HPCPAR_CODE"),
)


class RefusedError(InputError):
    """Slurm has certainly not taken the job."""


def submit(file: Path, site: Site, after: Sequence[str] = ()) -> str:
    """Submit a script through submitit, and return the job id. `after` has dependencies, as in `afterok:12`."""
    import submitit  # slow to import, and `render` does without it

    script = file.read_text(encoding="utf-8")
    # An option replaces the script's directive, so it has to repeat that.
    own = [shlex.split(each)[0] for each in re.findall(r"^#SBATCH --dependency=(.+)", script, re.MULTILINE)]
    options = [f"--dependency={','.join([*own[-1:], *after])}", "--kill-on-invalid-dep=yes"] if after else []

    class ScriptExecutor(submitit.SlurmExecutor):
        """Submits our script in place of submitit's own, whose pickles and signal handling suit one process only."""

        def _make_submission_file_text(self, command: str, uid: str) -> str:
            return script

        def _make_submission_command(self, submission_file_path: Path) -> list[str]:
            return ["sbatch", "--parsable", *options, str(file)]

        @staticmethod
        def _get_job_id_from_submission_command(string: bytes | str) -> str:
            """Some centres print a banner first, which may mention other jobs."""
            text = os.fsdecode(string)
            if ids := re.findall(r"^(?:Submitted batch job )?(\d+)(?:;\S+| on cluster \S+)?\s*$", text, re.MULTILINE):
                return str(ids[-1])
            raise InputError(f"sbatch named no job: {text!r}. Look in squeue before you submit again.", place=str(file))

    # `clean_env` hides the job that we may be inside of, and the SBATCH_ variables that would override the script.
    # It also hides how to reach Slurm, and defaults that the script leaves open.
    needed = ["SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS"]
    needed += [f"SBATCH_{option.upper()}" for option in _DEFAULTS if f"#SBATCH --{option}=" not in script]
    kept = {name: os.environ[name] for name in needed if name in os.environ}
    hidden = [name for name in os.environ if name.startswith(_OF_THIS_JOB) and current_job()]
    try:
        with (
            tempfile.TemporaryDirectory() as folder,
            submitit.helpers.clean_env(extra_names=hidden),
            contextlib.redirect_stderr(io.StringIO()),  # submitit prints the refusal that it also raises
        ):
            os.environ.update(kept)
            job_id = ScriptExecutor(folder)._submit_command("").job_id
    except submitit.core.utils.FailedJobError as error:
        if _REPLY_LOST.search(str(error)):  # Slurm may have taken the job all the same, and the job needs its directory
            raise InputError(f"{error}\nLook in squeue before you submit again.", place=str(file)) from None
        advice = "Check the site file and the experiment's resources; --dry-run shows the script."
        raise RefusedError(f"Slurm refused the job:\n{error}\n{advice}", place=f"site {site.name}") from None
    return job_id


def job_state(job_id: str) -> str | None:
    """Slurm's word for a job's state, FORGOTTEN if it knows no such job, or None if it does not answer.

    This needs no accounting, which not every cluster has.
    """
    answer = ask("squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={job_id}")
    if answer is None or (answer.returncode and "Invalid job id" not in answer.stderr):
        return None
    return answer.stdout.strip() or FORGOTTEN


def was_cancelled(job_id: str) -> bool:
    if (state := job_state(job_id)) != FORGOTTEN:
        return state == "CANCELLED"
    answer = ask("sacct", "--noheader", "--allocations", "--parsable2", "--format=State", f"--jobs={job_id}")
    return answer is not None and answer.stdout.startswith("CANCELLED")


def current_job() -> str:
    """The job that we are in, if any. A task of an array goes by its index: its plain id may mean the whole array."""
    array, task = (os.environ.get(f"SLURM_ARRAY_{part}_ID") for part in ("JOB", "TASK"))
    return f"{array}_{task}" if array and task else os.environ.get("SLURM_JOB_ID", "")


def most_array_tasks() -> int:
    answer = ask("scontrol", "show", "config", timeout=10)
    limits = re.findall(r"(?:^MaxArraySize\s*= |max_array_tasks=)([1-9]\d*)", answer.stdout if answer else "", re.M)
    return min(map(int, limits), default=1001)


def restart_count() -> int:
    return int(os.environ.get("SLURM_RESTART_COUNT", 0))


def cluster_name() -> str | None:
    answer = None if "SLURM_CLUSTER_NAME" in os.environ else ask("scontrol", "show", "config", timeout=10)
    found = answer and re.search(r"^ClusterName\s*= (\S+)", answer.stdout, re.MULTILINE)
    return found[1] if found else os.environ.get("SLURM_CLUSTER_NAME")


def seconds_left(job_id: str) -> float:
    """Until the job's time limit; infinite if it has none, or Slurm does not say."""
    answer = ask("squeue", "--noheader", "--format=%L", f"--jobs={job_id}", timeout=10)
    try:
        return parse_duration(answer.stdout if answer else "").total_seconds()
    except ValueError:
        return math.inf


def why_terminated(job_id: str, timeout: float = 2) -> str | None:
    """Why Slurm is ending the job that we are in, if it is: `time limit`, `preempted`, `requeued` or `cancelled`.

    The job's state is COMPLETING in each case, so the reason has to be read from other fields. Returns UNANSWERED
    if Slurm does not say within about `timeout` seconds.
    """
    deadline, fields = time.monotonic() + timeout, dict[str, str]()
    while "JobState" not in fields:  # Slurm's signal to the job may also hit the command that asks
        if (left := deadline - time.monotonic()) <= 0:
            return UNANSWERED
        answer = ask("scontrol", "--oneliner", "show", "job", job_id, timeout=left)
        fields = dict(reversed(re.findall(r"(\w+)=(\S*)", answer.stdout))) if answer else {}
        time.sleep(0.1 * (not fields))
    if fields.get("Reason") == "TimeLimit":
        return "time limit"
    if fields.get("StartTime", "") <= fields.get("PreemptTime", "None") != "None":  # not in an earlier attempt
        return "preempted"
    if int(fields.get("Restarts", 0)) > restart_count():
        return "requeued"
    if fields.get("Reason") == "NodeDown" or fields.get("JobState") == "NODE_FAIL":
        return "node failure"
    return "cancelled" if fields.get("JobState") in ("COMPLETING", "CANCELLED") else None


def requeue(job_id: str) -> str | None:
    """Returns why Slurm would not."""
    answer = ask("scontrol", "requeue", job_id)
    return "scontrol did not answer" if answer is None else answer.stderr.strip() if answer.returncode else None


def ask(*command: str, timeout: float = 60) -> subprocess.CompletedProcess[str] | None:
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_FILTERS)}
    environment["SLURM_BITSTR_LEN"] = "0"  # or a list of an array's tasks is cut off at 64 characters
    try:
        return subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=timeout, env=environment
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
