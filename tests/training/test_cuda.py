"""Each kind of layout and precision on GPUs, against one process on the CPU. They skip where there is no GPU.

With CUDA_TESTS_ON_CPU=1 the same bodies run on the CPU, which tests the tests.
"""

import json
import os

import pytest
import torch
import torch.distributed as dist

from hpcpar.config.layout import Layout
from hpcpar.config.placement import Placement
from hpcpar.runtime.clock import Clock
from hpcpar.runtime.device import bind
from hpcpar.training.compose import compose

from support import oracle, ranks
from support.attempts import attempts, both_ways, whole_and_in_pieces
from support.experiments import experiment, settings
from support.layouts import LAYOUTS, NO_NORM, REPLICAS

ON_CPU = bool(os.environ.get("CUDA_TESTS_ON_CPU"))
GPUS = torch.cuda.device_count()
pytestmark = pytest.mark.skipif(not (GPUS or ON_CPU), reason="needs a GPU")

STAGES = {"stages": 2, "microbatches": 2, "split": [4, 5]}
PAIRS = {  # with the size of their micro-batches; two GPUs are enough to run these on NCCL
    "tiles": ({"parallel.spatial.grid": "2x1"}, 8),
    "stages": ({"parallel.pipeline": STAGES}, 4),
    "replicas": (REPLICAS, 8),
    "planned stages": ({"parallel.pipeline": {"stages": 2, "microbatches": 2}}, 4),
    "our executor": ({"parallel.pipeline": {**STAGES, "fixed_shapes": False}}, 4),
    "gems": ({"parallel.pipeline": {**STAGES, "schedule": "gems"}}, 4),
    "zbv": ({"parallel.pipeline": {"stages": 2, "microbatches": 4, "schedule": "zbv"}}, 2),
    "recomputed": ({"parallel.pipeline": STAGES, "train.recompute": True, "train.clip_grad_norm": 0.5}, 4),
    "shared statistics": ({"parallel.replicas": 2, "train.sync_batchnorm": True}, 8),
    "dbs": ({**NO_NORM, "parallel": {"replicas": 2, "dbs": {"every": 1}}}, 8),
}
EXACT = {
    "one rank": ({"data.workers": 1}, 8),
    **PAIRS,
    **{name: LAYOUTS[name] for name in ("gpipe, 4 tiles into 1", "local replicas", "replicas of grids")},
}
TILED_PIPELINE = {"parallel.spatial": {"grid": "2x1", "stages": 1}, "parallel.pipeline": STAGES}


@pytest.fixture(params=["gloo"] if ON_CPU else ["gloo", "nccl"])
def on_gpus(request):
    """Like `run_ranks`: on gloo with one GPU for all ranks, or on NCCL with one for each."""

    def run(function, chosen, *args):
        size = Layout.of(chosen.parallel).size
        if request.param == "nccl" and not 1 < size <= GPUS:
            pytest.skip(f"NCCL needs several ranks with a GPU each, and here are {size} on {GPUS}")
        return ranks.run_ranks(size, _rebound, request.param, ON_CPU, function, chosen, *args)

    return run


def _rebound(world, backend, on_cpu, function, *args):
    """Starts the world again, on the device that a job would bind."""
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    rank, size = world.rank, world.everyone.size
    placement = Placement(size, 1, size, None, 1, local=True, gpu_map=[0] * size if backend == "gloo" else None)
    binding = bind("cpu" if on_cpu else "cuda", placement, rank)
    assert size == 1 or binding.backend == backend
    world.close()
    world.__init__(dist.PrefixStore("bound", world.store), rank, size, binding, Clock(binding.device))
    return function(world, *args)


def trained(on_gpus, changes):
    chosen = experiment(changes)
    weights, tables = ranks.joined(Layout.of(chosen.parallel), on_gpus(ranks._train, chosen, None))
    assert all(device.startswith("cpu" if ON_CPU else "cuda") for device in tables["ranks"]["device"])
    assert min(tables["ranks"]["compute_seconds"]) > 0
    return weights, tables


@pytest.mark.parametrize("name", EXACT)
def test_each_kind_of_layout_matches_one_process(on_gpus, name):
    changes, microbatch = EXACT[name]
    changes = {"data.train.args": {"count": 21}, "train.epochs": 2, **changes}
    oracle.assert_same(*trained(on_gpus, changes), oracle.train(settings(changes), microbatch=microbatch))


@pytest.mark.parametrize("name", ["tiles", "stages", "replicas"])
@pytest.mark.parametrize(
    ("precision", "tf32", "tolerance"),
    [("fp32", False, 1e-4), ("fp32", True, 1e-2), ("bf16", None, 0.05), ("fp16", None, 0.05)],
)
def test_each_precision_stays_close_to_fp64(on_gpus, name, precision, tf32, tolerance):
    changes, microbatch = PAIRS[name]
    changes = {**changes, "train.precision": precision, "train.tf32": tf32, "train.epochs": 2, "optimizer.lr": 0.01}
    weights, tables = trained(on_gpus, changes)
    expected = oracle.train(settings(changes), microbatch=microbatch)
    assert tables["steps"]["loss"] == pytest.approx(expected.losses, abs=tolerance)
    torch.testing.assert_close(weights["4.weight"].double(), expected.weights["4.weight"], rtol=0, atol=tolerance / 5)
    assert not torch.equal(weights["4.weight"], oracle.build_model(settings(changes))[4].weight.float())


@pytest.mark.parametrize("optimizer", ["sgd", "adam", "lab:Counting"])
def test_all_stages_skip_a_step_that_overflows_in_one(on_gpus, optimizer):
    changes = {"model.name": "lab:steep", "train.precision": "fp16", "train.epochs": 1, "train.batch_size": 22}
    changes |= {"optimizer": {"name": optimizer, "lr": 0.1}, "parallel.pipeline": {"stages": 2, "split": [8, 1]}}
    initial = oracle.build_model(settings(changes)).float().state_dict()
    torch.testing.assert_close(dict(trained(on_gpus, changes)[0]), dict(initial), rtol=0, atol=0)


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("layout", [{"parallel.pipeline": STAGES}, TILED_PIPELINE], ids=["stages", "after tiles"])
def test_compiled_stages_match_one_process(on_gpus, layout):
    changes = {**layout, "train.compile": True, "data.train.args": {"count": 16}, "train.epochs": 1}
    oracle.assert_same(*trained(on_gpus, changes), oracle.train(settings(changes), microbatch=4))


def test_a_deterministic_run_resumes_bit_for_bit(on_gpus, tmp_path):
    changes = {"train.precision": "fp16", "train.deterministic": True, "optimizer": {"name": "adam", "lr": 0.01}}
    chosen = experiment({**changes, "model.name": "lab:with_dropout", "parallel.replicas": 2})
    whole, pieces = both_ways(chosen, on_gpus(whole_and_in_pieces, chosen, tmp_path, [2, 7, None]))
    torch.testing.assert_close(dict(pieces[0]), dict(whole[0]), rtol=0, atol=0)


def test_a_trace_shows_the_kernels(on_gpus, tmp_path):
    on_gpus(attempts, experiment({**PAIRS["tiles"][0], "train.profile": {"start": 1, "steps": 1}}), tmp_path, [None])
    events = json.loads((tmp_path / "profile/rank-1-steps-1-1.json").read_text())["traceEvents"]
    assert ("cpu_op" if ON_CPU else "kernel") in {event.get("cat") for event in events}


def _step_without_waiting(world, chosen):
    trainer = compose(chosen, world, lambda *_, **__: None)
    trainer.train_epoch(0)  # cuDNN's trials do wait
    trainer.reporter._send_steps = lambda: None  # as does reading the metrics, twice a second
    if world.device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    trainer.train_epoch(1)
    if world.device.type == "cuda":
        torch.cuda.set_sync_debug_mode("default")
    return float(trainer.tally.weight)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_step_never_waits_for_the_gpu(on_gpus, precision):
    chosen = experiment({"train.precision": precision, "train.clip_grad_norm": 1})
    assert on_gpus(_step_without_waiting, chosen) == [2 * 22]


def _pass_on_large_halos(world, _):
    """Each is still being computed when it is posted, and its memory is wanted again as soon as it is let go."""
    group, peer, wrong = world.group([0, 1]), 1 - world.rank, 0
    for turn in range(20):
        tile = torch.zeros(2048, 512, device=world.device).add_(2 * turn + world.rank)
        padded = torch.full((2048, 512), -1.0, device=world.device)
        exchange = group.start_exchange([(peer, tile[:, :256])], [(peer, padded[:, 256:])])
        del tile
        padded[:, :256] = torch.full((2048, 512), 2.0 * turn + peer, device=world.device)[:, :256]
        exchange.finish()
        wrong = wrong + (padded != 2 * turn + peer).sum()
    return int(wrong)


def test_transfers_wait_for_the_computation_and_it_for_them(on_gpus):
    assert on_gpus(_pass_on_large_halos, experiment(REPLICAS)) == [0, 0]
