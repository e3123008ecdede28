"""What the replica trainers learn: replica_accuracy.py CIFAR10_IMAGE_FOLDER WIKITEXT2_FOLDER

The Transformer trains on a third of WikiText-2's validation file, and validates on a tenth of its test file.
"""

import sys
from pathlib import Path

from running import changing, job, run

cifar, wikitext = (str(Path(path).resolve()) for path in sys.argv[1:])

for name in ("cifar-averaging", "cifar-averaging-7"):
    accuracy = run(job(name), changing({"data.name": "image_folder", "data.root": cifar}))[1]["epochs"]["val_accuracy"]
    print(f"{name}: {accuracy[-1]:.2%} after the last epoch, and at best {accuracy.max():.2%}", flush=True)

text = {"data.root": wikitext, "data.args": {"train": "valid.txt", "val": "test.txt"}, "data.eval_limit": 640}
text |= {"data.limit": 1920, "train.epochs": 3, "optimizer.lr": 0.5}
layouts = {"one process": {"parallel": {}}, "DBS": {"parallel": {"replicas": 2, "dbs": {}}, "faults.slowdown.1": 2}}
for title, layout in layouts.items():
    _, tables = run(job("dbs-transformer"), changing(text | layout))
    print(f"Perplexity, {title}: {tables['epochs']['val_perplexity'].round(1)}; shares {tables['ranks']['batch_size']}")
