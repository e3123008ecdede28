"""Times `hpcpar status` on a sweep of 1,000 held jobs, on a private Slurm. Ten of them have 100,000 steps each."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from hpcpar.results.recorder import Recorder
from hpcpar.results.run_directory import RunDirectory

CLUSTER = Path(__file__).resolve().parent.parent / "tests/slurm-cluster.sh"


def seconds(*arguments: str) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "hpcpar", *arguments], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


def measure() -> None:
    experiment = "name: many\nmodel: lenet\ndata: synthetic\ntrain: {epochs: 1, batch_size: 1}\n"
    Path("exp.yaml").write_text(f"{experiment}sweep: {{seed: {list(range(1000))}}}\n")
    Path("site.yaml").write_text("directives: [--hold]\n")
    print(f"submit: {seconds('submit', 'exp.yaml', '--site', 'site.yaml', '--out', 'sweep'):.1f} s")
    for run in RunDirectory.find(Path("sweep"))[:10]:
        recorder = Recorder(run)
        recorder.describe(epochs=1, steps_per_epoch=200_000)
        recorder.add_rows(
            "steps", [{"step": n, "epoch": 0, "loss": 1, "samples": 1, "seconds": 1} for n in range(10**5)]
        )
        recorder.publish()
    times = [seconds("status", "sweep") for _ in range(5)]
    print(f"status: {statistics.median(times):.2f} s ({min(times):.2f} to {max(times):.2f})")
    print(f"cancel: {seconds('cancel', 'sweep'):.1f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.chmod(folder, 0o755)
        subprocess.run(["bash", CLUSTER, "up", "slurm"], check=True, stdout=subprocess.DEVNULL)
        try:
            os.environ["SLURM_CONF"] = os.path.realpath("slurm/slurm.conf")
            measure()
        finally:
            subprocess.run(["bash", CLUSTER, "down", "slurm"], check=True)
