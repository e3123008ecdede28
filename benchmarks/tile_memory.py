"""A rank's memory on tiles against one process's, on the CPU. It needs about 16 GiB."""

import resource

from running import run

MIB = 2**20
CAP = 5 * 2**30


def train(size, grid, **options):
    data = {"name": "synthetic", "size": size, "limit": 2, "eval_limit": 1, "args": {"channels": 16, "classes": 16}}
    experiment = {"model": "stack:build", "data": data, "parallel": {"spatial": {"grid": grid}}}
    attributes, tables = run({**experiment, "train": {"epochs": 1, "batch_size": 1, "device": "cpu"}}, **options)
    return attributes, max(tables["ranks"]["peak_memory_bytes"], default=0)


def cap():
    resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))


print("Growth of the largest rank's peak resident memory, from 32 to 1024 pixels")
for order in ("true", "false"):
    options = ["--set", f"train.channels_last={order}"]
    growth = {
        grid: train(1024, grid, options=options)[1] - train(32, grid, options=options)[1]
        for grid in ("1x1", "2x1", "2x2")
    }
    figures = (f"{grid}: {grown / MIB:.0f} MiB ({grown / growth['1x1']:.3f})" for grid, grown in growth.items())
    print(f"  channels_last {order:5}  {'  '.join(figures)}", flush=True)

print(f"4096 pixels, with each process's data capped at {CAP // 2**30} GiB")
for grid in ("1x1", "2x2"):
    attributes, peak = train(4096, grid, before=cap)
    outcome = f"peak {peak / MIB:.0f} MiB" if peak else attributes["error"].strip().splitlines()[-1][-140:]
    print(f"  {grid}: {attributes['state']}, {outcome}", flush=True)
