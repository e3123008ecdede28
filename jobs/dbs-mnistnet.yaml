# The published set-up of dynamic batch sizes on Fashion-MNIST, with its random stragglers.
# Without `dbs` the shares are even; `dbs.weights: equal` is its ablation; `resources.gpu_map: [0, 0, 0, 1]` puts three
# workers on one GPU.
name: dbs-mnistnet
model: {name: mnistnet}
data: {name: fashion_mnist}
optimizer: {name: sgd, lr: 0.01, args: {momentum: 0.9}, lr_schedule: one_cycle}
train: {epochs: 10, batch_size: 64}
parallel:
  replicas: 4
  dbs: {every: epoch}
faults:
  stragglers: {probability: 0.1, seconds: [5, 10], epochs: [4, 20]}
