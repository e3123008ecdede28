"""DeepSpeed's pipeline, with its default partition, which balances parameters."""

from __future__ import annotations

import deepspeed
from deepspeed.pipe import PipelineModule

from benchmarks.speed.rank import Rank
from benchmarks.speed.workload import layers_of, mean_loss


def pipeline(rank: Rank) -> None:
    rank.join()
    deepspeed.init_distributed()
    model = PipelineModule(layers_of(rank.model), num_stages=rank.size, loss_fn=mean_loss)
    samples = rank.case.batch // rank.case.microbatches
    config = {
        "train_batch_size": rank.case.batch,
        "train_micro_batch_size_per_gpu": samples,
        "gradient_clipping": 0.0,
        "steps_per_print": 10**9,
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=rank.optimizer(model.parameters()), config=config)
    microbatches = (rank.place(*batch) for batch in rank.batches(samples))
    while True:
        rank.gate.note_loss(engine.train_batch(microbatches), parts=rank.size)
        rank.gate.after_step()
