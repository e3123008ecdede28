# Two replicas train alone, and average their weights over MPI every 8 steps.
name: averaging
model: {name: lenet}
data: {name: synthetic, limit: 4096}
optimizer: {name: sgd, lr: 0.01, args: {momentum: 0.9}}
train: {epochs: 3, batch_size: 64}
parallel:
  replicas: 2
  averaging: {every: 8}
