"""All that a trainer needs to go on, by names that hold in every layout. docs/formats.md lists them.

Random numbers and the learning rate follow from the place in the run, so that place is all that is kept of them.
"""

from __future__ import annotations

import json
from collections import defaultdict
from dataclasses import asdict
from typing import Any

import torch

from hpcpar.config.errors import InputError
from hpcpar.config.layout import Layout
from hpcpar.parallel.replicas.averaging import Averaging
from hpcpar.runtime.world import World
from hpcpar.training.loop import Trainer
from hpcpar.training.objective import Tally
from hpcpar.training.storage import Stored


class Snapshots:
    def __init__(self, trainer: Trainer, world: World) -> None:
        """Make it before the first step."""
        self._trainer = trainer
        self._world = world
        self._experiment = experiment = trainer.feed.experiment
        self._layout = Layout.of(experiment.parallel)
        self._role = self._layout.role(world.rank)
        self._averaging = trainer.sync if isinstance(trainer.sync, Averaging) else None
        held = set(trainer.holding.parameters())
        self._parameters = {name: each for name, each in trainer.holding.model.named_parameters() if each in held}
        self._settings = [
            {key: repr(value) for key, value in group.items() if key != "params"}
            for group in trainer.optimizer.param_groups
        ]
        self._shape = {
            "replicas": self._layout.replicas,
            "replica_size": self._layout.replica_size,
            "averaging": self._averaging is not None,
            "optimizer": experiment.optimizer.name,
            "layout": json.dumps([asdict(self._layout), trainer.plan.cuts]),
        }

    def take(self, epoch: int, batch: int) -> tuple[dict[str, Any], dict[str, Any]]:
        """This rank's values, and the manifest, before a batch of an epoch."""
        trainer, role, averaging = self._trainer, self._role, self._averaging
        values: dict[str, Any] = {f"rank.{self._world.rank}": self._own_state(within_epoch=batch > 0)}
        if role.tile == role.local_replica == 0 and (averaging or role.replica == 0):
            prefix, outer = _prefix(role.replica), averaging.outer_state() if averaging and not role.replica else {}
            values |= {f"{prefix}model.{name}": value for name, value in trainer.holding.entries(role.stage).items()}
            for name, parameter in self._parameters.items():
                if trainer.holding.owners[name][0] == role.stage:
                    state = trainer.optimizer.state.get(parameter, {})
                    values |= {f"{prefix}optimizer.{name}/{key}": value for key, value in state.items()}
                    values |= {f"outer.{name}/{key}": value for key, value in outer.get(parameter, {}).items()}
        return values, {
            **self._shape,
            "epoch": epoch,
            "step": epoch * trainer.feed.steps("train") + batch + trainer.reporter.step_offset,
            "samples": trainer.feed.samples_before(epoch, batch),
            "shares": list(trainer.shares.sizes),
            "sums": self._world.everyone.all_reduce(trainer.tally.sums()).tolist(),
        }

    def restore(self, stored: Stored) -> tuple[int, int]:
        """Returns the epoch and the batch to go on with."""
        trainer, manifest, replica = self._trainer, stored.manifest, self._role.replica
        same = {key for key, value in self._shape.items() if manifest[key] == value}
        twin = replica if "replicas" in same else 0  # the replica whose place this one takes
        prefix = _prefix(twin if self._averaging and "averaging" in same else 0)
        self._restore_model(stored, f"{prefix}model.")
        if "optimizer" in same:
            self._restore_optimizer(self._by_parameter(stored, f"{prefix}optimizer."))
        if self._averaging and (outer := self._by_parameter(stored, "outer.")):
            self._averaging.start_outer()
            for parameter, views in self._averaging.outer_state().items():
                for key, view in views.items():
                    view.copy_(outer[parameter][key])

        epoch, batch = manifest["epoch"], trainer.feed.resume(manifest["epoch"], manifest["samples"])
        step = epoch * trainer.feed.steps("train") + batch
        trainer.reporter.step_offset, trainer.faults.reached = manifest["step"] - step, step - 1
        trainer.rates.go_to(step - 1)
        shares, dbs = tuple(manifest["shares"]), self._experiment.parallel.dbs
        fitting = (len(shares), sum(shares)) == (len(trainer.shares.sizes), sum(trainer.shares.sizes))
        if dbs and fitting and max(shares) <= (dbs.max_share or max(shares)):
            trainer.shares.sizes = shares
        key = f"rank.{self._world.rank if 'layout' in same else twin * manifest['replica_size']}"
        self._restore_own(own := stored.read([key])[key], same, manifest["sums"])
        part = "own" if "layout" in same else None if self._world.rank else "all"
        trainer.tally.metrics = trainer.objective.metrics.restore(own.get("metrics", {}), part, manifest["samples"] > 0)
        if self._averaging and step > self._averaging.settings.warmup:
            self._averaging.together = None
        return epoch, batch

    def _own_state(self, within_epoch: bool) -> dict[str, Any]:
        trainer, averaging = self._trainer, self._averaging
        return {
            "buffers": trainer.holding.buffers(),  # within an epoch, each replica has its own
            "sums": trainer.tally.sums().tolist(),
            "metrics": trainer.objective.metrics.save(trainer.tally.metrics, self._world.everyone),
            "progress": trainer.reporter.progress(within_epoch),
            "loss_scale": (trainer.loss_scale.value, trainer.loss_scale.good_steps)
            if trainer.loss_scale.enabled
            else None,
            "round": (averaging.steps, averaging.samples) if averaging else (0, 0),
            "gradients": trainer.gradients.previous,
            # Some optimisers keep state among their settings.
            "groups": [
                {
                    key: value
                    for key, value in group.items()
                    if key not in ("params", "lr") and repr(value) != fresh.get(key)
                }
                for group, fresh in zip(trainer.optimizer.param_groups, self._settings, strict=True)
            ],
        }

    @torch.no_grad()
    def _restore_own(self, own: dict[str, Any], same: set[str], all_sums: list[float]) -> None:
        trainer, world = self._trainer, self._world
        trainer.reporter.carried = own["progress"]
        if trainer.loss_scale.enabled and own["loss_scale"]:
            trainer.loss_scale.value, trainer.loss_scale.good_steps = own["loss_scale"]
        if self._averaging:
            self._averaging.steps, self._averaging.samples = own["round"]
        for group, changed in zip(trainer.optimizer.param_groups, own["groups"] * ("optimizer" in same), strict=False):
            group.update(changed)
        if "layout" not in same:
            trainer.tally = Tally.of(all_sums) if world.rank == 0 else Tally()
            return
        trainer.tally = Tally.of(own["sums"])
        trainer.gradients.previous = own["gradients"] and [each.to(world.device) for each in own["gradients"]]
        for buffer, value in zip(trainer.holding.buffers(), own["buffers"], strict=True):
            buffer.copy_(value)

    def _restore_model(self, stored: Stored, prefix: str) -> None:
        holding = self._trainer.holding
        entries, present = holding.entries(), set(stored.keys)
        if missing := [name for name in entries if prefix + name not in present]:
            raise _changed(f"has no {missing[0]}")
        if extra := [key for key in present if key.startswith(prefix) and key[len(prefix) :] not in holding.owners]:
            raise _changed(f"has {min(extra).removeprefix(prefix)}, which the model has not")
        values = {
            key.removeprefix(prefix): value for key, value in stored.read([prefix + name for name in entries]).items()
        }
        for name, value in values.items():
            if isinstance(value, torch.Tensor) and getattr(entries[name], "shape", value.shape) != value.shape:
                raise _changed(f"has {name} in the shape {tuple(value.shape)}, not {tuple(entries[name].shape)}")
        state = holding.model.state_dict()  # for the versions that modules note in it
        state.update(values)
        holding.model.load_state_dict(state)

    def _by_parameter(self, stored: Stored, prefix: str) -> dict[torch.Tensor, dict[str, Any]]:
        names = {key: key.removeprefix(prefix).rpartition("/") for key in stored.keys if key.startswith(prefix)}
        states: dict[torch.Tensor, dict[str, Any]] = defaultdict(dict)
        for key, value in stored.read([key for key, (name, *_) in names.items() if name in self._parameters]).items():
            states[self._parameters[names[key][0]]][names[key][2]] = value
        return states

    def _restore_optimizer(self, states: dict[torch.Tensor, dict[str, Any]]) -> None:
        optimizer = self._trainer.optimizer
        whole = optimizer.state_dict()
        for number, parameter in enumerate(each for group in optimizer.param_groups for each in group["params"]):
            if parameter in states:
                whole["state"][number] = {key: _laid_out(value, parameter) for key, value in states[parameter].items()}
        optimizer.load_state_dict(whole)


def _prefix(replica: int) -> str:
    return f"replica.{replica}." if replica else ""


def _laid_out(value: Any, parameter: torch.Tensor) -> Any:
    """Fused optimisers walk a weight and its state in step, so both need the same order in memory."""
    if isinstance(value, torch.Tensor) and value.shape == parameter.shape and not value.is_sparse:
        return torch.empty_like(parameter, dtype=value.dtype, device="cpu").copy_(value)
    return value


def _changed(what: str) -> InputError:
    return InputError(f"The checkpoint {what}. Restore the model's code and arguments as they were.", "model")
