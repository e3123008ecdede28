"""Tiles x stages x replicas as 16 real ranks on the four-node test cluster, against plain PyTorch in one process.

Run `python -m benchmarks.sixteen_ranks` in the repository's root. It needs what .ci/run installs, and about 7 GiB.
"""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import h5py
import torch
import yaml

TESTS = Path(__file__).resolve().parent.parent / "tests"
sys.path.insert(0, str(TESTS))

from support import experiments, oracle  # noqa: E402

CHANGES = {
    "parallel": {"replicas": 2, "spatial": {"grid": "2x2"}, "pipeline": {"stages": 2, "microbatches": 2}},
    "train.sync_batchnorm": True,
    "resources": {"gpus_per_rank": "1/2", "time": "20m"},  # the GPUs are stand-ins, which put four ranks on a node
}
SITE = {"name": "test-cluster", "gpus_per_node": 2, "cpus_per_node": 8}
SITE["env"] = {"MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}


@contextmanager
def cluster(folder):
    """The environment in which Slurm's commands reach it."""
    script, environment = ["bash", TESTS / "slurm-cluster.sh"], {"PORT": "16917", **os.environ}
    try:
        printed = subprocess.check_output([*script, "up", folder], env=environment, text=True)
        yield environment | dict(word.split("=", 1) for word in printed.split() if word != "export")
    finally:
        subprocess.run([*script, "down", folder], env=environment, check=True)


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o755)
        (site := folder / "site.yaml").write_text(yaml.safe_dump(SITE))
        command = ["submit", experiments.write(folder, CHANGES), "--site", site, "--out", folder / "run", "--wait"]
        with cluster(folder / "cluster") as environment:
            subprocess.run([sys.executable, "-m", "hpcpar", *command], env=environment, check=True)
        weights = torch.load(folder / "run/model.pt")
        with h5py.File(folder / "run/metrics.h5") as file:
            tables = {name: {key: group[key][:].tolist() for key in group} for name, group in file.items()}

    expected = oracle.train(experiments.settings(CHANGES), microbatch=4)
    losses = [abs(ours - theirs) for ours, theirs in zip(tables["steps"]["loss"], expected.losses, strict=True)]
    print(
        f"{len(set(tables['ranks']['rank']))} ranks on {len(set(tables['ranks']['host']))} hosts, {len(losses)} steps"
    )
    errors = [float((weights[name] - value).abs().max()) for name, value in expected.weights.items()]
    print(f"Largest error in a weight or buffer: {max(errors):.1e}; in a step's loss: {max(losses):.1e}")
    oracle.assert_same(weights, tables, expected)


if __name__ == "__main__":
    main()
