# Segmentation on four tiles. No rank ever holds a whole image, a whole mask or a whole output.
name: unet
model: {name: unet, args: {width: 16, depth: 3}}
data: {name: synthetic, size: 256, limit: 64, args: {task: segment, classes: 4}}
optimizer: {name: adam, lr: 3e-3}
train: {epochs: 2, batch_size: 2}
parallel:
  spatial: {grid: 2x2, fuse: 2}
