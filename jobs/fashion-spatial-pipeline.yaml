# LeNet on Fashion-MNIST, with its convolutions in four tiles that feed one rank.
name: fashion-spatial-pipeline
model: {name: lenet}
data: {name: fashion_mnist}
optimizer: {name: adam, lr: 2e-3}
train: {epochs: 4, batch_size: 128}
parallel:
  spatial: {grid: 2x2, stages: 1}
  pipeline: {stages: 2, microbatches: 2, split: [fc1]}
