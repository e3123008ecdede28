# The recipe of cifar-averaging on seven workers. Each takes a seventh of the steps; averaging more often, with momentum
# on the averages, makes up for that.
name: cifar-averaging-7
model: {name: lenet}
data: {name: cifar10, normalize: {mean: 0.5, std: 0.5}}
optimizer: {name: sgd, lr: 1e-3, args: {momentum: 0.9}}
train: {epochs: 25, batch_size: 112}
parallel:
  replicas: 7
  averaging: {every: 112, outer: {lr: 1, momentum: 0.7}}
