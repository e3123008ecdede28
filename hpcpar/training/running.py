"""A rank's part of one attempt: from the newest checkpoint to the final weights, or to a stop."""

from __future__ import annotations

from pathlib import Path

from hpcpar.config.experiment import Experiment
from hpcpar.config.layout import Layout
from hpcpar.results.run_directory import RunDirectory
from hpcpar.runtime.gate import Gate
from hpcpar.runtime.world import World
from hpcpar.training.compose import compose
from hpcpar.training.keeping import Keeper, StoppedError, newest_intact
from hpcpar.training.reporting import Send
from hpcpar.training.weights import collect_weights, save_weights


def train(
    experiment: Experiment, world: World, gate: Gate, send: Send, run: RunDirectory, scratch: Path, plan: str | None
) -> None:
    """All that the ranks write goes through `scratch`, which is there only while their attempt owns the run."""
    checkpoint, damaged = newest_intact(run.checkpoints, world)
    trainer = compose(experiment.changed({"init_from": None}) if checkpoint else experiment, world, send, plan)
    try:
        Keeper(trainer, world, gate, send, scratch).run(checkpoint, damaged)
    except StoppedError:
        send("stopped")
        return
    with gate.patiently():
        if (weights := collect_weights(trainer.holding, Layout.of(experiment.parallel), world)) is not None:
            save_weights(weights, run.model, scratch)
        trainer.test()  # after saving, so that an error in the test split costs nothing
