# ResNet-18 on 1,000 images of CIFAR-10, in five stages. The stem and each group of blocks has a rank of its own.
name: resnet18-five-stages
model: {name: resnet18}
data: {name: cifar10, limit: 1000}
optimizer: {name: adam, lr: 1e-3}
train: {epochs: 5, batch_size: 64, grad_distance: true}
parallel:
  pipeline: {stages: 5, microbatches: 2, split: [layer1, layer2, layer3, layer4]}
