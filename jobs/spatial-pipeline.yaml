# An unmodified ResNet-18 in tiles and stages, on 5 ranks. Four tiles share its first layers, and feed one rank that
# holds the rest.
name: spatial-pipeline
model: {name: resnet18}
data: {name: synthetic, size: 64, limit: 192}
optimizer: {name: adam, lr: 1e-3}
train: {epochs: 3, batch_size: 16}
parallel:
  spatial: {grid: 2x2, stages: 1}
  pipeline: {stages: 2, microbatches: 2, split: [layer2]}
