"""`hpcpar verify`: runs one batch in the experiment's layout on this machine, and judges the gradients."""

from __future__ import annotations

import json
import sys
from dataclasses import replace
from typing import Any

from hpcpar.launch import dry_run, preflight
from hpcpar.launch.downloads import fetch_data
from hpcpar.launch.job import Job
from hpcpar.results.progress import Display

TOLERANCE = 1e-9  # absolute, or relative for gradients above 1
_MOST_SAMPLES = 2  # in a micro-batch: the one process holds the activations of them all
_SAME_MATHS: dict[str, Any] = {
    "train.precision": "fp64",
    "parallel.dbs": None,
    "parallel.averaging": None,
}


def verify(job: Job, full_size: bool, display: Display) -> bool:
    fetch_data([job], display.say)
    with job.document.locating():
        size = preflight.require_runnable(job, display.say, shrink=not full_size)
        small, cuts = dry_run.shrink(job, size, _MOST_SAMPLES)
    display.say("Comparing one batch's gradients with one process's: on the CPU, in fp64, without dropout.")
    if job.experiment.parallel.averaging:
        display.say("Averaging is a different algorithm, so here the replicas sum their gradients.")
    history = dry_run.run(replace(small, experiment=small.experiment.changed(_SAME_MATHS)), cuts, display, "verify")
    if history.state != "completed":
        print(history.attributes["error"].rstrip(), file=sys.stderr)
        return False

    findings = json.loads(history.attributes["verification"])
    wrong = [group for group in findings["groups"] if group["error"] > TOLERANCE * max(group["gradient"], 1)]
    display.tabulate(
        ["parameter group", "largest gradient", "largest error", "in", ""],
        [
            [
                g["group"],
                f"{g['gradient']:.1e}",
                f"{g['error']:.1e}",
                g["parameter"],
                "MISMATCH" if g in wrong else "ok",
            ]
            for g in findings["groups"]
        ],
    )
    if not wrong:
        display.say(f"The gradients match within {TOLERANCE:.0e}.")
    elif findings["random"]:
        display.say("The gradients differ, but the model draws random numbers of its own. Switch that off to compare.")
    else:
        display.say(
            f"The gradients differ. The cause lies in or after {wrong[-1]['group']}. "
            "Look for a tiling rule of your own, or a loss that is not a mean over samples."
        )
    return not wrong
