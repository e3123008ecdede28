# MPI4DL's standard benchmark at 1024 pixels. Four tiles feed one rank, in micro-batches of one image.
name: amoebanet-1024
model: {name: amoebanet_d, args: {layers: 18, filters: 416}}
data: {name: synthetic, size: 1024, limit: 200, eval_limit: 8}
optimizer: {name: sgd, lr: 1e-3, args: {momentum: 0.9}}
train: {epochs: 2, batch_size: 2}
parallel:
  spatial: {grid: 2x2, stages: 1}
  pipeline: {stages: 2, microbatches: 2}
