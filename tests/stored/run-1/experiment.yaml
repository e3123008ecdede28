name: test
seed: 3
workdir: /srv/lab
model:
  name: lab:small
  args: {}
data:
  args: {}
  train:
    name: lab:Images
    args: {}
  val:
    name: lab:Images
    args:
      count: 11
      seed: 2
  test: false
  shuffle: false
  augment: false
  workers: 0
loss:
  name: cross_entropy
  args: {}
optimizer:
  name: sgd
  args:
    momentum: 0.9
    weight_decay: 0.01
  lr: 0.05
train:
  epochs: 3
  batch_size: 8
  accumulate: 1
  precision: fp64
  device: cpu
  recompute: false
  sync_batchnorm: false
  grad_distance: false
  deterministic: false
parallel:
  replicas: 1
  pipeline:
    stages: 2
    microbatches: 1
    schedule: 1f1b
    local_replicas: 1
    split:
    - 4
    - 5
faults:
  slowdown: {}
  rank_slowdown: {}
  episodes:
  - replica: 0
    factor: 400.0
    start: 3
    stop: 5
checkpoint:
  enabled: true
  every: 30m
  keep: 1
  best: false
resources:
  time: 01:00:00
  retries: 3
