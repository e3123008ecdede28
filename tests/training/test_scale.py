"""What a rank does in a large job, counted on the meta device and torch's fake backend."""

import importlib

import pytest

from support.commands import ROOT


@pytest.fixture
def scale(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return importlib.import_module("benchmarks.scale")


def test_groups_messages_and_memory_of_a_rank_do_not_grow_with_the_replicas(scale):
    jobs = [scale.job(count, layers=3, filters=8, size=64, grids=("2x2", "2x1"), split=(2, 7)) for count in (2, 128)]
    few, many = map(scale.start_counts, jobs)
    assert few == many
    assert all(few.values())
    few, many = map(scale.step_counts, jobs)
    assert many.pop("calls") < 1.02 * few.pop("calls")
    assert few == many
    assert all(few.values())


def test_a_halo_exchange_does_not_grow_with_the_grid(scale):
    small, large = (scale.halo_counts(side, tile=8, channels=2) for side in (3, 32))
    assert small["messages"] == large["messages"] == 2 * 8
    assert small["bytes in messages"] == large["bytes in messages"] == 2 * (4 * 8 + 4) * 2 * 4
    assert large["calls"] < 1.2 * small["calls"]
