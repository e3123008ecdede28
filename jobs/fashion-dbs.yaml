# LeNet on Fashion-MNIST, in four replicas with dynamic batch sizes. One of them computes three times slower.
name: fashion-dbs
model: {name: lenet}
data: {name: fashion_mnist}
optimizer: {name: adam, lr: 2e-3}
train: {epochs: 4, batch_size: 128}
parallel:
  replicas: 4
  dbs: {every: 20}
faults: {slowdown: {3: 3}}
