"""Turns a count of ranks into nodes, GPUs and cores."""

from __future__ import annotations

import math
from dataclasses import dataclass

from hpcpar.config.errors import InputError
from hpcpar.config.experiment import Experiment
from hpcpar.config.layout import Layout
from hpcpar.config.site import Site

# Without GPUs nothing says what part of a node is a rank's, and a small job should not pay for 128 cores unasked.
_MOST_CPUS_UNASKED = 8


@dataclass(frozen=True)
class Placement:
    ranks: int
    nodes: int
    ranks_per_node: int  # at most: later nodes may hold one fewer
    cpus_per_rank: int | None  # None on this machine: the ranks divide the cores that they find
    ranks_per_gpu: int  # 0 for no GPUs
    local: bool = False  # no GPUs were granted, so the ranks make do with those that they find

    @property
    def gpus_per_node(self) -> int:
        return math.ceil(self.ranks_per_node / self.ranks_per_gpu) if self.ranks_per_gpu else 0


def place(experiment: Experiment, site: Site) -> Placement:
    """Use the fewest nodes that hold the ranks, and spread the ranks evenly so that few GPUs idle."""
    ranks, resources = Layout.of(experiment.parallel).size, experiment.resources
    share = resources.gpus_per_rank
    if share is None:
        share = 1 if site.gpus_per_node or site.is_local else 0
    ranks_per_gpu = round(1 / share) if share else 0
    if site.is_local:
        return Placement(ranks, 1, ranks, None, ranks_per_gpu, local=True)
    _require_gpus(experiment, site, ranks_per_gpu)

    room = site.gpus_per_node * ranks_per_gpu or ranks
    cpus = resources.cpus_per_rank
    if site.cpus_per_node:
        if cpus is None:
            fair = max(site.cpus_per_node // room, 1)
            cpus = fair if ranks_per_gpu else min(fair, _MOST_CPUS_UNASKED)
        if cpus > site.cpus_per_node:
            raise InputError(
                f"A node of {site.name} has {site.cpus_per_node} cores. Use at most that many.",
                "resources.cpus_per_rank",
            )
        room = min(room, site.cpus_per_node // cpus)
    nodes = math.ceil(ranks / room)
    return Placement(ranks, nodes, math.ceil(ranks / nodes), cpus or 1 + experiment.data.workers, ranks_per_gpu)


def _require_gpus(experiment: Experiment, site: Site, ranks_per_gpu: int) -> None:
    if not site.gpus_per_node and (ranks_per_gpu or experiment.train.device == "cuda"):
        raise InputError(
            f"The site {site.name} has no GPUs. Pass --site with a file that sets gpus_per_node.",
            "resources.gpus_per_rank" if ranks_per_gpu else "train.device",
        )
    if ranks_per_gpu > 1 and site.gpu_request == "per_task":
        raise InputError(
            f"The site {site.name} asks for a GPU for each task, so ranks cannot share one. "
            "Use 1, or set gpu_request to per_node in the site file.",
            "resources.gpus_per_rank",
        )
