# The published set-up of dynamic batch sizes with ResNet-101. It also uses data.name: cifar100.
name: dbs-resnet101
model: {name: resnet101, args: {norm: group, small_images: true}}
data: {name: cifar10, augment: true}
optimizer: {name: sgd, lr: 0.01, args: {momentum: 0.9}, lr_schedule: one_cycle}
train: {epochs: 10, batch_size: 64}
parallel:
  replicas: 4
  dbs: {every: epoch}
