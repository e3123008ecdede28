"""gloo forgives orders of communication that hang NCCL. So record each rank, and replay it under NCCL's rules:

- There are no tags: between two ranks of a group, the nth send meets the nth receive.
- A rank's operations run in order, each to its end. Only the transfers of one batch are under way together.
- A send may wait for its receive, and a collective for all of its group.

The default group stays on gloo in a real job too, so its sends do not wait, and keep their tags.
"""

from collections import Counter

import pytest
import torch.distributed as dist
from torch.distributed.pipelining import schedules

from hpcpar.config.layout import Layout
from hpcpar.runtime import wires
from hpcpar.training.compose import compose

from support.experiments import experiment
from support.layouts import LAYOUTS
from support.ranks import run_ranks


def _record(world, experiment):
    log, counts = [], Counter()
    wires.MOST_RANKS = 0  # a GPU's tensors never take them

    def name(group):
        return "host" if group in (None, dist.group.WORLD) else tuple(dist.get_process_group_ranks(group))

    def numbered(*channel):
        counts[channel] += 1
        return *channel[1:], counts[channel]

    def collective(function, position):
        def recording(*args, group=None, **options):
            members = tuple(dist.get_process_group_ranks(group))
            log.append([(numbered("collective", name(group)), (function.__name__, args[position].nbytes), members)])
            return function(*args, group=group, **options)

        return recording

    def note(operations):
        entries = []
        for op in operations:
            sending, host = op.op is dist.isend, name(op.group) == "host"
            ends = (world.rank, op.peer) if sending else (op.peer, world.rank)
            waits_for = () if sending and host else ends
            entries.append(
                (numbered(sending, name(op.group), ends, op.tag if host else 0), op.tensor.nbytes, waits_for)
            )
        log.append(entries)

    def batch(operations, start=dist.batch_isend_irecv):
        note(operations)
        return start(operations)

    def batch_in_torch(operations, desc=None, start=schedules._batch_p2p):
        if len({op.op for op in operations}) == 1:  # it posts these one by one, and only mixed ones as a batch
            for op in operations:
                note([op])
        return start(operations)

    dist.all_reduce, dist.broadcast = collective(dist.all_reduce, 0), collective(dist.broadcast, 0)
    dist.all_gather, dist.batch_isend_irecv = collective(dist.all_gather, 1), batch
    schedules._batch_p2p = batch_in_torch
    world.renumber = lambda _: None  # the log goes by one set of numbers
    compose(experiment, world, lambda *_, **__: None).run()
    return log


def replay(logs):
    """Each log is a list of batches of (what, content, the ranks that must have posted it). Returns the stuck ranks."""
    posted, queues = {}, [list(log) for log in logs]
    while True:
        for rank, queue in enumerate(queues):
            for what, content, _ in queue[0] if queue else ():
                posted.setdefault(what, {})[rank] = content
                assert len(set(posted[what].values())) == 1, f"{what} is not the same on every rank: {posted[what]}"
        ready = [q for q in queues if q and all(set(ranks) <= posted[what].keys() for what, _, ranks in q[0])]
        if not ready:
            return [rank for rank, queue in enumerate(queues) if queue]
        for queue in ready:
            queue.pop(0)


def test_the_replay_finds_two_ranks_that_both_send_first():
    there, back = ("there", 4, (0, 1)), ("back", 4, (0, 1))
    assert replay([[[there], [back]], [[back], [there]]]) == [0, 1]
    assert replay([[[there, back]], [[back], [there]]]) == []


MORE = {
    "1f1b": {"parallel.pipeline": {"stages": 4, "microbatches": 8}},
    "1f1b, ours": {"parallel.pipeline": {"stages": 4, "microbatches": 8, "fixed_shapes": False}},
    **{
        name: {
            "parallel.spatial.grid": "2x1",
            "parallel.pipeline": {"stages": stages, "microbatches": 8, "schedule": name},
        }
        for name, stages in {
            "interleaved_1f1b": 3,
            "looped_bfs": 2,
            "zero_bubble": 2,
            "zbv": 3,
            "dualpipe_v": 2,
        }.items()
    },
    "synchronised": {
        "parallel": {"replicas": 2, "pipeline": {"stages": 2, "microbatches": 4, "schedule": "gems"}},
        "train.sync_batchnorm": True,
        "train.clip_grad_norm": 1,
    },
    "dbs": {"parallel": {"replicas": 2, "dbs": {"every": 1}, "pipeline": {"stages": 2, "microbatches": 2}}},
    "dense": {
        "model.name": "lab:dense",
        "data.train.name": "lab:Masks",
        "data.val": None,
        "parallel.spatial.grid": "3x2",
    },
}


@pytest.mark.parametrize("name", [*LAYOUTS, *MORE])
def test_no_layout_can_deadlock_on_nccl(name):
    chosen = experiment({"data.train.args": {"count": 13}, "train.epochs": 1, **(MORE.get(name) or LAYOUTS[name][0])})
    if chosen.parallel.pipeline.split == "auto" and name not in ("1f1b", "replicas of gems"):  # planning is slow
        chosen = chosen.changed({"parallel.pipeline.split": "even"})
    logs = run_ranks(size := Layout.of(chosen.parallel).size, _record, chosen)
    assert size == 1 or all(any(what[0] != "host" for batch in log for what, _, _ in batch) for log in logs)
    assert replay(logs) == []
