"""MPI4DL's layouts, for a batch of 8, each with the size of its micro-batches."""


def _layout(spatial=None, **pipeline):
    return {"parallel.spatial": spatial, "parallel.pipeline": pipeline}


ONE_TILED = {"grid": "2x1", "stages": 1}
NO_NORM = {"model.args": {"norm": False}}
REPLICAS = {**NO_NORM, "parallel.replicas": 2}

LAYOUTS = {
    "gpipe, 4 tiles into 1": (_layout({"grid": "2x2", "stages": 1}, stages=2, microbatches=2, schedule="gpipe"), 4),
    "two tiled stages of four": (
        _layout({"grid": "1x2", "stages": 2}, stages=4, microbatches=4, split=[1, 4, 3, 1]),
        2,
    ),
    "a grid for each stage": (_layout({"grid": ["2x2", "1x3"]}, stages=3, microbatches=2, split=[3, 2, 4]), 4),
    "a finer grid later": (_layout({"grid": ["1x2", "2x2"]}, stages=2, microbatches=2, split=[2, 7]), 4),
    "a grid too fine for its maps": (_layout({"grid": ["2x1", "6x1"]}, stages=2, split=[5, 4]), 8),
    "one image at a time": (_layout(ONE_TILED, stages=3, microbatches=8), 1),
    "fused": (_layout({"grid": "2x2", "stages": 1, "fuse": 3}, stages=2, microbatches=2, split=[5, 4]), 4),
    "local replicas": (_layout(ONE_TILED, stages=3, microbatches=2, local_replicas=3, split=[4, 2, 3]), 4),
    "local replicas after a gather": (_layout(ONE_TILED, stages=2, local_replicas=3, split=[8, 1]), 8),
    "gems": (_layout(stages=2, microbatches=4, schedule="gems"), 2),
    "gems, odd stages": (_layout(stages=3, microbatches=8, schedule="gems", split=[1, 2, 6]), 1),
    "gems, 4 tiles into 1": (_layout({"grid": "2x2", "stages": 1}, stages=2, microbatches=4, schedule="gems"), 2),
    "gems, all tiled": (_layout({"grid": ["2x1", "1x3"]}, stages=2, microbatches=2, schedule="gems"), 4),
    "gems, local replicas": (
        _layout(ONE_TILED, stages=2, microbatches=2, schedule="gems", local_replicas=3, split=[4, 5]),
        4,
    ),
    "accumulate": ({"train.accumulate": 4}, 2),
    "accumulate, gems": ({**_layout(ONE_TILED, stages=2, microbatches=2, schedule="gems"), "train.accumulate": 2}, 2),
    "replicas of tiles": ({**_layout({"grid": "2x1", "fuse": 2}), **REPLICAS, "train.accumulate": 2}, 8),
    "replicas of grids": ({**_layout({"grid": ["2x1", "1x2"]}, stages=2, microbatches=2), **REPLICAS}, 8),
    "replicas of local replicas": ({**_layout(ONE_TILED, stages=2, microbatches=2, local_replicas=2), **REPLICAS}, 8),
    "replicas of gems": ({**_layout(ONE_TILED, stages=2, microbatches=2, schedule="gems"), **REPLICAS}, 8),
}
