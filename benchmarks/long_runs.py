"""Whether a run of 100,000 steps costs more for each than one of 10,000: in the ranks, and in recording."""

import statistics
import tempfile
import time
from pathlib import Path

from running import run

from hpcpar.results.recorder import Recorder
from hpcpar.results.run_directory import RunDirectory

EPOCHS, STEPS = 100, 1000
EXPERIMENT = {
    "model": {"name": "mlp", "args": {"width": 4, "depth": 1}},
    "data": {"name": "synthetic", "size": 2, "limit": 2 * STEPS, "eval_limit": 2},
    "train": {"epochs": EPOCHS, "batch_size": 2},
    "parallel": {"replicas": 2},
}
STEP_SECONDS, STEPS_IN_A_MESSAGE = 0.005, 100


def recording(steps):
    """The supervisor's seconds for each of the last 10,000 steps. Its clock moves on as if they were trained."""
    real, trained = time.monotonic, 0.0
    time.monotonic = lambda: real() + trained
    with tempfile.TemporaryDirectory() as folder:
        recorder, costs = Recorder(RunDirectory.create("long", Path(folder, "run"))), []
        for first in range(0, steps, STEPS_IN_A_MESSAGE):
            rows = [
                {"step": first + at, "epoch": 0, "loss": 1 / 3, "lr": 0.1, "samples": 2, "seconds": 1 / 7}
                for at in range(STEPS_IN_A_MESSAGE)
            ]
            trained += STEP_SECONDS * STEPS_IN_A_MESSAGE
            started = time.perf_counter()
            recorder.add_rows("steps", rows)
            recorder.publish_if_due()
            costs.append(time.perf_counter() - started)
    time.monotonic = real
    return sum(costs[-10_000 // STEPS_IN_A_MESSAGE :]) / 10_000


_, tables = run(EXPERIMENT)
for steps in (10_000, 100_000):
    memory = tables["ranks"]["peak_memory_bytes"][tables["ranks"]["epoch"] == steps // STEPS - 1].max()
    step = statistics.median(tables["steps"]["seconds"][steps - 5000 : steps])
    cost = statistics.median(recording(steps) for _ in range(3))
    print(f"After {steps:,} steps, a rank has {memory / 2**20:.1f} MiB.")
    print(f"  A step takes {step * 1e3:.2f} ms, and recording it {cost * 1e6:.0f} microseconds.")
