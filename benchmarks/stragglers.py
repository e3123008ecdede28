"""DBS and rounds by time, against even shares and rounds by steps, with one of two replicas three times slower."""

import numpy as np
from running import changing, run, spread

STEPS, ROUNDS = 80, 5
EXPERIMENT = {
    "model": "stack:group_normed",
    "data": {"name": "synthetic", "limit": 64 * STEPS, "eval_limit": 2},
    "train": {"epochs": 1, "batch_size": 64},
    "parallel": {"replicas": 2},
}
SLOW, DBS = {"faults.slowdown.1": 3}, {"parallel.dbs": {}}


def tables(changes):
    return run(EXPERIMENT, changing(changes))[1]


def speed(changes):
    """Under DBS, once it has had 20 steps to find the shares; with averaging, over the whole epoch."""
    found = tables(changes)
    if "parallel.averaging.every" in changes:
        return found["epochs"]["samples_per_second"][0]
    return found["steps"]["samples"][20:].sum() / found["steps"]["seconds"][20:].sum()


def compare(title, ours, theirs):
    print(f"{title}: {spread([speed(ours) / speed(theirs) for _ in range(ROUNDS)])}", flush=True)


def settling(start=17, stop=48):
    """Steps until the slow replica's share is, and stays, within 3 samples of where it ends up."""
    shares = tables({**DBS, "faults.episodes": [{"replica": 1, "factor": 3, "start": start, "stop": stop}]})["shares"]
    steps, sizes = (shares[key][shares["replica"] == 1] for key in ("step", "share"))
    at_each_step = sizes[np.searchsorted(steps, np.arange(STEPS), "right") - 1]
    phases = at_each_step[start:stop], at_each_step[stop:]
    print(
        "  the slow replica's share:",
        ", ".join(f"{size} from step {step}" for step, size in zip(steps, sizes, strict=True)),
    )
    return [np.flatnonzero(abs(phase - phase[-1]) > 3).max(initial=-1) + 1 for phase in phases]


compare("DBS against even shares", SLOW | DBS, SLOW)
compare("The same on equal workers", DBS, {})
compare(
    "Rounds of 2 s against rounds of 20 steps",
    SLOW | {"parallel.averaging.every": "2s"},
    SLOW | {"parallel.averaging.every": 20},
)
starting, ending = zip(*(settling() for _ in range(ROUNDS)), strict=True)
print(f"Steps to settle when a slowdown starts: {spread(starting, '.0f')}; when it ends: {spread(ending, '.0f')}")
