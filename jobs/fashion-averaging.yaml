# LeNet on Fashion-MNIST, in four replicas that average their weights over MPI.
name: fashion-averaging
model: {name: lenet}
data: {name: fashion_mnist}
optimizer: {name: adam, lr: 2e-3}
train: {epochs: 4, batch_size: 128}
parallel:
  replicas: 4
  averaging: {every: 20}
