# An MLP of 36,749,322 parameters on the nodes of Amazon Computers, cut by the planner.
# The file comes from github.com/shchur/gnn-benchmark. For the two-branch form, set model.args.branches to 2.
name: amazon-mlp
model: {name: mlp}
data: {name: graph, root: ~/data/amazon_electronics_computers.npz, test: true}
optimizer: {name: adam, lr: 1e-4}
train: {epochs: 100, batch_size: 8192}
parallel:
  pipeline: {stages: 4, microbatches: auto, schedule: gpipe}
