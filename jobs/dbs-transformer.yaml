# The published set-up of dynamic batch sizes with a Transformer. The folder holds WikiText-2 (Merity et al. 2016).
name: dbs-transformer
model: {name: transformer}
data: {name: text, root: ~/data/wikitext-2}
optimizer: {name: sgd, lr: 0.01, args: {momentum: 0.9}, lr_schedule: one_cycle}
train: {epochs: 10, batch_size: 64, clip_grad_norm: 0.25}
parallel:
  replicas: 4
  dbs: {every: epoch}
