"""Averaging over real MPI, against its replicas side by side in one process."""

import pytest
import torch
from torch.nn import functional as F

from support import lab, oracle
from support.experiments import experiment, settings
from support.ranks import train_over_mpi

NO_NORM = {"model.args": {"norm": False}}
OUTER = {"lr": 0.7, "momentum": 0.6}
TILED = {"parallel.replicas": 2, "parallel.spatial.grid": "2x1"}
PIPELINED = {"parallel.replicas": 2, "parallel.pipeline": {"stages": 2, "microbatches": 2}}


def averaging(replicas=4, **options):
    return {"parallel.replicas": replicas, "parallel.averaging": options}


SIMULATED = {
    "running statistics, and replicas left empty": ({**averaging(every=2), "data.train.args.count": 18}, None),
    "gems": ({**averaging(every="epoch"), **PIPELINED, "parallel.pipeline.schedule": "gems"}, 2),
    "weights shared between stages": (
        {**averaging(every=2, outer=OUTER), **PIPELINED, "model.name": "lab:Woven"}
        | {"parallel.pipeline.schedule": "zbv", "parallel.pipeline.split": ["b", "c", "d"]},
        2,
    ),
    "resnet18, whose weights go in many pieces": (
        {**averaging(every=1), **TILED, "model.name": "resnet18", "train.epochs": 1}
        | {"data.train.args": {"count": 8, "size": [40, 40]}},
        None,
    ),
    "a warm-up into the second epoch": ({**averaging(every=2, warmup=4, outer=OUTER), **TILED, **NO_NORM}, None),
    "sgd's momentum reset": (averaging(every=2, reset_momentum=True), None),
    "adam's reset": ({**averaging(every=2, reset_momentum=True), "optimizer": {"name": "adam", "lr": 0.01}}, None),
}
# With a learning rate of 0, the losses show which samples were taken, whoever took them.
STILL = {**NO_NORM, "optimizer.lr": 0, "data.train.args.count": 203, "train.epochs": 2, "faults.slowdown": {1: 20}}
BY_TIME = {
    "pipelines": {**STILL, **averaging(every="0.3s", warmup=2), **PIPELINED},
    "workers": {**STILL, **averaging(every="1h"), **PIPELINED, "data.workers": 1},
    "learning": {
        **averaging(every="0.1s", outer=OUTER),
        "optimizer": {"name": "adam", "lr": 0.02},
        "data.train.args.count": 1280,
        "train.batch_size": 64,  # BatchNorm over two samples would leave little to learn from
        "train.epochs": 4,
        "faults.slowdown": {3: 3},
    },
}


@pytest.fixture(scope="module")
def runs():
    cases = {name: changes for name, (changes, _) in SIMULATED.items()} | BY_TIME
    return dict(zip(cases, train_over_mpi(list(map(experiment, cases.values()))), strict=True))


@pytest.mark.parametrize("name", SIMULATED)
def test_averaging_matches_a_simulation_of_its_replicas(runs, name):
    changes, microbatch = SIMULATED[name]
    oracle.assert_same(*runs[name], oracle.simulate_averaging(settings(changes), microbatch))


def test_every_rank_trains_and_no_sample_is_left_over(runs):
    tables = runs["running statistics, and replicas left empty"][1]
    assert tables["rounds"]["samples"] == [16, 2] * 3
    assert tables["rounds"]["step"] == [1, 2, 4, 5, 7, 8]
    assert min(tables["ranks"]["compute_seconds"]) > 0


@pytest.mark.parametrize("name", ["pipelines", "workers"])
def test_in_rounds_by_time_each_sample_is_used_once_and_a_slow_replica_takes_fewer(runs, name):
    weights, tables = runs[name]
    expected = oracle.train(settings(BY_TIME[name]))
    expected.gradients = []  # the recorded ones are those of one share
    oracle.assert_same(weights, tables, expected)
    assert tables["steps"]["step"] == list(range(52))
    assert sum(tables["rounds"]["samples"]) == 2 * 203 - 8 * BY_TIME[name]["parallel.averaging"].get("warmup", 0)
    ranks = tables["ranks"]
    taken = [
        sum(n for rank, n in zip(ranks["rank"], ranks["samples"], strict=True) if rank == first) for first in (0, 2)
    ]
    assert sum(taken) == 2 * 203
    assert taken[0] > 1.5 * taken[1]


def test_rounds_by_time_learn_and_end_on_one_model(runs):
    weights, tables = runs["learning"]
    assert len(tables["rounds"]["drift"]) > 3
    assert tables["epochs"]["train_loss"][-1] < 0.8 * tables["epochs"]["train_loss"][0]
    model, data = lab.small().double().eval(), lab.Images(count=11, seed=2)
    model.load_state_dict(weights)
    with torch.no_grad():
        assert tables["epochs"]["val_loss"][-1] == pytest.approx(
            F.cross_entropy(model(data.images), data.labels).item()
        )
