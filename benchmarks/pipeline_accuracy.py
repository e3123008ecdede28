"""Whether pipelines learn as one process does: pipeline_accuracy.py CORA_NPZ CIFAR10_IMAGE_FOLDER"""

import sys
from pathlib import Path

from running import changing, job, run, spread

SEEDS = 0, 1, 2
cora, cifar = (str(Path(path).resolve()) for path in sys.argv[1:])


def accuracies(name, changes, table, column):
    return spread([run(job(name), changing({**changes, "seed": seed}))[1][table][column][-1] for seed in SEEDS], ".3f")


print("GraphSAGE in two stages:", accuracies("cora-graphsage", {"data.root": cora}, "test", "accuracy"), flush=True)
images = {"data.name": "image_folder", "data.root": cifar, "data.eval_limit": 2000}
for title, layout in (("five stages", {}), ("one process, whole batches", {"parallel": {}})):
    found = accuracies("resnet18-five-stages", images | layout, "epochs", "val_accuracy")
    print(f"ResNet-18 in {title}: {found}", flush=True)
