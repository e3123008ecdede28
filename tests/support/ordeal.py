"""A run that lasts for as long as a test needs it to, and what it must end with."""

import os
import signal

import torch

from support.commands import read_metrics, survivors, wait_until
from support.experiments import experiment, write
from support.ranks import train, train_over_mpi


class Ordeal:
    def __init__(self, folder, changes):
        self.folder, self.run = folder, folder / "run"
        self.changes = {"model": {"name": "lab:paced", "args": {"folder": str(folder)}}, "data.val": None}
        self.changes |= {"data.shuffle": True, "data.augment": True, "data.train.args.count": 100, "train.epochs": 24}
        self.changes |= {"optimizer.lr": 0.01, **changes}
        self.path = write(folder, self.changes)
        (folder / "slow").touch()

    def tables(self):
        return read_metrics(self.run)[1]

    def await_training(self, attempt):
        """Until that attempt has taken some steps."""

        def is_training():
            tables = self.tables() if (self.run / "metrics.h5").exists() else {"attempts": {"first_step": []}}
            first = tables["attempts"]["first_step"][attempt - 1 :]
            return first and len(tables["steps"]["step"]) > first[0] + 1

        wait_until(is_training, seconds=150)

    def signal_a_rank(self, number=signal.SIGKILL):
        os.kill(max(survivors(self.folder)), number)

    def finish(self):
        (self.folder / "slow").unlink()
        wait_until(lambda: read_metrics(self.run)[0]["state"] in ("completed", "failed", "cancelled"))
        return self.assert_undisturbed()

    def assert_undisturbed(self):
        """Returns why each attempt ended, and the step that each began with."""
        attributes, tables = read_metrics(self.run)
        assert attributes["state"] == "completed", attributes["error"]
        wait_until(lambda: not survivors(self.folder), seconds=30)
        chosen = experiment(self.changes)
        weights, expected = train_over_mpi([chosen])[0] if chosen.parallel.needs_mpi else train(chosen)
        torch.testing.assert_close(dict(torch.load(self.run / "model.pt")), dict(weights), rtol=0, atol=0)
        for table, column in (("steps", "step"), ("steps", "loss"), ("epochs", "train_loss")):
            assert tables[table][column] == expected[table][column]
        return tables["attempts"]["reason"], tables["attempts"]["first_step"]
