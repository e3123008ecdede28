"""What each default speed-up gives: one rank, one thread, through `hpcpar submit --local`, interleaved."""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import h5py
import yaml

CASES = {
    "LeNet, 32 pixels, batch 16, SGD": ("lenet", 32, 16, 4096, {"name": "sgd", "args": {"momentum": 0.9}}),
    "ResNet-18, 32 pixels, batch 64, Adam": ("resnet18", 32, 64, 512, {"name": "adam"}),
    "ResNet-18, 512 pixels, batch 2, Adam": ("resnet18", 512, 2, 6, {"name": "adam"}),
}
VARIANTS = {
    "default": ([], {}),
    "without channels-last": (["--set", "train.channels_last=false"], {}),
    "without a fused optimiser": (["--set", "optimizer.args.fused=false"], {}),
    "without huge pages": ([], {"THP_MEM_ALLOC_ENABLE": "0"}),
}
ROUNDS = 3


def speed(case, options, variables):
    model, size, batch, samples, optimizer = case
    data = {"name": "synthetic", "size": size, "limit": samples, "eval_limit": 2}
    experiment = {"name": "tuning", "model": model, "data": data, "optimizer": optimizer}
    with tempfile.TemporaryDirectory() as folder:
        path, run = Path(folder, "exp.yaml"), Path(folder, "run")
        path.write_text(yaml.safe_dump({**experiment, "train": {"epochs": 2, "batch_size": batch}}))
        command = [sys.executable, "-m", "hpcpar", "submit", path, "--local", "--no-check", "--out", run, *options]
        subprocess.run(
            command, env={**os.environ, "OMP_NUM_THREADS": "1", **variables}, check=True, capture_output=True
        )
        with h5py.File(run / "metrics.h5") as file:
            return file["epochs/samples_per_second"][-1]


for title, case in CASES.items():
    rounds = [{name: speed(case, *variant) for name, variant in VARIANTS.items()} for _ in range(ROUNDS)]
    print(f"{title}: {statistics.median(speeds['default'] for speeds in rounds):.1f} samples/s")
    for name in list(VARIANTS)[1:]:
        ratios = sorted(speeds["default"] / speeds[name] for speeds in rounds)
        print(f"  {statistics.median(ratios):.2f} times the speed {name} ({ratios[0]:.2f} to {ratios[-1]:.2f})")
