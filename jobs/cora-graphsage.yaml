# GraphSAGE on Cora, with a stage for each of its two layers. The file comes from github.com/shchur/gnn-benchmark.
name: cora-graphsage
model: {name: graphsage}
data: {name: graph, root: ~/data/cora.npz, args: {fanout: [15, 15]}, test: true}
optimizer: {name: adam, lr: 3e-3, args: {weight_decay: 5e-4}}
train: {epochs: 10, batch_size: 256}
parallel:
  pipeline: {stages: 2, microbatches: 2}
