"""The planner's cut against every other on two ranks, and how long it takes to plan a large job."""

import json
import statistics
import time

import numpy as np
from running import changing, run, spread

from hpcpar.parallel.pipeline.solver import Hardware, Load, solve

EXPERIMENT = {
    "model": "resnet18",
    "data": {"name": "synthetic", "size": 64, "limit": 320, "eval_limit": 2},
    "optimizer": "adam",
    "train": {"epochs": 1, "batch_size": 32},
    "parallel": {"pipeline": {"stages": 2, "microbatches": 4}},
}
FINALISTS = ROUNDS = 3


def speed(**pipeline):
    attributes, tables = run(
        EXPERIMENT, changing({f"parallel.pipeline.{key}": value for key, value in pipeline.items()})
    )
    return tables["epochs"]["median_samples_per_second"][0], json.loads(attributes["plan"])


def solving_seconds(layers=1000, ranks=64):
    random, nodes = np.random.RandomState(0), np.arange(ranks) % 8
    seconds, memory, spike = random.rand(3, layers)
    moved = np.array([0, *random.rand(layers - 1) * 20, 0])
    loads = [Load((seat,), seconds, 0 * seconds, memory, spike, moved, moved, 0.01) for seat in range(ranks)]
    links = np.where(nodes[:, None] == nodes, 100, 10) + np.diag([np.inf] * ranks)
    started = time.perf_counter()
    solve(loads, Hardware(random.uniform(0.5, 1, ranks), links, np.full(ranks, 15.0)))
    return time.perf_counter() - started


print(f"Solving for 1,000 layers on 64 ranks: {spread([solving_seconds() for _ in range(ROUNDS)])} s", flush=True)
cuts = [layer["name"] for layer in speed()[1]["measurements"]["layers"][1:]]
first = {cut: speed(split=[cut])[0] for cut in cuts}
print("Images a second:", ", ".join(f"{cut} {value:.0f}" for cut, value in first.items()), flush=True)

# One run of each would flatter the luckiest cut, so the fastest few run again, in turn with the planner.
cases = {cut: {"split": [cut]} for cut in sorted(cuts, key=first.get)[-FINALISTS:]}
cases |= {"planned": {}, "even": {"split": "even"}, "planned, on our executor": {"fixed_shapes": False}}
rounds = [{name: speed(**pipeline) for name, pipeline in cases.items()} for _ in range(ROUNDS)]
best = max(list(cases)[:FINALISTS], key=lambda cut: statistics.median(each[cut][0] for each in rounds))
for name in cases:
    chosen = ", ".join(each[name][1]["cuts"][0] for each in rounds)
    print(
        f"{name}: {spread([each[name][0] / each[best][0] for each in rounds])} of the speed of {best}; cut at {chosen}"
    )
