"""What each default speed-up gives one rank: the median step's speed, in interleaved rounds."""

import statistics

from running import run

CASES = {
    "LeNet, 32 pixels, batch 16, SGD": ("lenet", 32, 16, 8192, {"name": "sgd", "args": {"momentum": 0.9}}),
    "ResNet-18, 32 pixels, batch 64, Adam": ("resnet18", 32, 64, 768, {"name": "adam"}),
    "ResNet-18, 512 pixels, batch 2, Adam": ("resnet18", 512, 2, 12, {"name": "adam"}),
}
ROUNDS = 3
HEAP_LIMIT = {"MALLOC_MMAP_THRESHOLD_": f"{16 * 2**20}", "MALLOC_TRIM_THRESHOLD_": f"{1024 * 2**20}"}


def speed(case, *options, **variables):
    model, size, batch, samples, optimizer = case
    data = {"name": "synthetic", "size": size, "limit": samples, "eval_limit": 2}
    experiment = {"model": model, "data": data, "optimizer": optimizer, "train": {"epochs": 1, "batch_size": batch}}
    attributes, tables = run(experiment, options, variables)
    return tables["epochs"]["median_samples_per_second"][0], attributes["channels_last"]


def ratios(case):
    default, last = speed(case)
    others = {
        f"with channels-last {'off' if last else 'on'}": speed(case, "--set", f"train.channels_last={not last}"),
        "without a fused optimiser": speed(case, "--set", "optimizer.args.fused=false"),
        "without huge pages": speed(case, THP_MEM_ALLOC_ENABLE="0"),
        "with a tiled rank's heap limit": speed(case, **HEAP_LIMIT),
    }
    return {name: default / other for name, (other, _) in others.items()}


for title, case in CASES.items():
    rounds = [ratios(case) for _ in range(ROUNDS)]
    print(title)
    for name in rounds[0]:
        found = sorted(each[name] for each in rounds)
        print(
            f"  {statistics.median(found):.2f} times the speed {name} ({found[0]:.2f} to {found[-1]:.2f})", flush=True
        )
