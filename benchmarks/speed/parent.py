"""Averaging as it is often written: rank 0 only averages, and the others send it their pickled state dicts."""

from __future__ import annotations

import torch
from mpi4py import MPI

from benchmarks.speed.rank import Rank
from benchmarks.speed.workload import mean_loss

_WORLD = MPI.COMM_WORLD


def averaging(rank: Rank) -> None:
    """A turn is one round."""
    if _WORLD.size != rank.size:
        raise RuntimeError("mpiexec does not belong to the MPI library that mpi4py loads.")
    (_work if _WORLD.rank else _average)(rank)


def _average(rank: Rank) -> None:
    inputs, labels = rank.place(*next(rank.batches()))
    with torch.no_grad():  # one worker takes half of hpcpar's batch, so only the loss before any step can be compared
        rank.gate.note_loss(mean_loss(rank.model(inputs), labels))
    while True:
        states = _WORLD.gather(None)[1:]
        _WORLD.bcast({key: torch.stack([state[key] for state in states]).mean(0) for key in states[0]})
        rank.gate.end_turn()


def _work(rank: Rank) -> None:
    model, optimizer = rank.model, rank.optimizer(rank.model.parameters())
    for step, (inputs, labels) in enumerate(rank.loader(replica=0), 1):
        optimizer.zero_grad()
        mean_loss(model(inputs), labels).backward()
        optimizer.step()
        if step >= rank.case.warmup and (step - rank.case.warmup) % rank.case.steps == 0:
            _WORLD.gather(model.state_dict())
            model.load_state_dict(_WORLD.bcast(None))
        rank.gate.after_step()
