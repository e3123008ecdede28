# Replica 1 computes three times slower, so dynamic batch sizes move most of each batch to replica 0.
name: dbs
model: {name: lenet}
data: {name: synthetic, limit: 8192}
optimizer: {name: sgd, lr: 0.02, args: {momentum: 0.9}}
train: {epochs: 3, batch_size: 128}
parallel:
  replicas: 2
  dbs: {every: 5}
faults: {slowdown: {1: 3}}
