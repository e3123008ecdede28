"""A new user's day on a real Slurm, in a folder of their own, with a model and a dataset of their own."""

import csv
import json
import re
from pathlib import Path

import pytest

import hpcpar

from support.commands import invoke, wait_until

LAB = """
import pathlib, time, torch

class Rings(torch.utils.data.Dataset):
    def __init__(self, count, seed):
        self.radii = torch.randint(2, (count,), generator=torch.Generator().manual_seed(seed))
    def __len__(self):
        return len(self.radii)
    def __getitem__(self, index):
        axis = torch.linspace(-1, 1, 12)
        return ((axis[:, None] ** 2 + axis**2).sqrt() < 0.4 + 0.4 * self.radii[index]).float()[None], self.radii[index]

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        print("building the first draft")
        self.conv, self.head = torch.nn.Conv2d(1, 4, 3), torch.nn.Linear(4, 2)
    def forward(self, x):
        if not x.is_meta and (pathlib.Path(__file__).parent / "slow").exists():
            time.sleep(0.3)
        return self.head(self.conv(x).relu().mean((2, 3)))

def margin(outputs, targets):
    return (outputs[:, 1] - outputs[:, 0]).abs().mean()
"""
EXPERIMENT = """
name: rings
model: "rings:Net"
data:
  train: {name: "rings:Rings", args: {count: 256, seed: 0}}
  val: {name: "rings:Rings", args: {count: 32, seed: 1}}
metrics: {margin: "rings:margin"}
optimizer: {name: adam}
train: {epochs: 4, batch_size: 8}
resources: {time: 20m}
sweep: {optimizer.lr: [3e-2, 1e-2, 1e-5], seed: [0, 1], max_running: 2}
"""


@pytest.mark.timeout(600)
def test_from_a_bare_cluster_to_a_report(cluster, tmp_path, monkeypatch):
    invoke("site", "detect", "--out", "detected.yaml")
    mine = "extends: detected.yaml\ngpus_per_node: 0  # PyTorch cannot use these\nmaster_address: 127.0.0.1\n"
    Path("mine.yaml").write_text(mine + "targets: {small: {cpus_per_node: 1}}\n")
    monkeypatch.setenv("HPCPAR_SITE", "mine.yaml")
    trial = invoke("site", "test", "--nodes", 1, "--out", "trial")
    assert re.search(r"(?s)1 rank on 1 node.*bandwidth.*\n0 .*The site works", trial)

    Path("rings.py").write_text(LAB)
    Path("exp.yaml").write_text(EXPERIMENT)
    assert "6 points" in invoke("check", "exp.yaml")
    Path("slow").touch()
    assert "of 6 points" in invoke("submit", "exp.yaml", "--no-check")
    Path("rings.py").write_text("half an edit (")
    (sweep,) = Path("runs").iterdir()

    def points():
        return json.loads(invoke("status", "--json"))

    wait_until(lambda: all(point["step"] for point in points()[:2]))
    assert [point["state"] for point in points()] == ["running"] * 2 + ["pending"] * 4
    assert "002, 003, 004, 005: As many points run as sweep.max_running allows" in invoke("status", sweep)
    assert re.search(r"(?s)on n\d.* of 128 steps.*loss \d.*time left +about", invoke("status", sweep / "000"))
    assert "building the first draft" in invoke("logs", sweep / "001", "--rank", 0)

    assert "Cancelled 6 runs" in invoke("cancel", sweep)
    assert {point["state"] for point in points()} == {"cancelled"}
    Path("slow").unlink()
    assert "Your code has changed (rings.py). It runs as it was submitted" in invoke("resume", sweep, "--no-check")
    assert "epoch 4/4" in invoke("logs", sweep / "005", "--follow")
    assert hpcpar.Run(sweep).wait()
    assert [point["restarts"] for point in points()] == [1, 1, 0, 0, 0, 0]
    assert "6 completed" in invoke("resume", sweep)

    runs = hpcpar.Run(sweep).points
    assert [run.tables()["steps"]["step"].tolist() for run in runs] == [list(range(128))] * 6
    invoke("report", sweep)
    assert "optimizer.lr" in (sweep / "report.html").read_text()
    invoke("export", sweep, "--format", "csv")
    with (sweep / "csv/epochs.csv").open() as file:
        last = [row for row in csv.DictReader(file) if row["epoch"] == "3"]
    assert [float(row["val_loss"]) for row in last] == [run.tables()["epochs"]["val_loss"][-1] for run in runs]
    assert [(float(row["optimizer.lr"]), float(row["val_margin"]) > 1) for row in last[::4]] == [(0.03, 1), (1e-5, 0)]
