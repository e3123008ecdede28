# The published recipe for parameter averaging, with LeNet on CIFAR-10. Two workers of 16 samples average each epoch.
# Its random stalls are `faults: {stalls: {probability: 0.1, seconds: 5}}`.
name: cifar-averaging
model: {name: lenet}
data: {name: cifar10, normalize: {mean: 0.5, std: 0.5}}
optimizer: {name: sgd, lr: 1e-3, args: {momentum: 0.9}}
train: {epochs: 25, batch_size: 32}
parallel:
  replicas: 2
  averaging: {every: epoch}
