#!/bin/bash
# Trains LeNet on all of Fashion-MNIST with each trainer, across two nodes of the private test cluster.
# Needs what .ci/run installs. Run it from the repository's root.
set -euo pipefail
work=$(mktemp -d)
chmod 755 "$work"
variables=$(PORT=${PORT:-16917} tests/slurm-cluster.sh up "$work/cluster")
trap 'tests/slurm-cluster.sh down "$work/cluster"; rm -r "$work"' EXIT
eval "$variables"

cat >"$work/site.yaml" <<SITE
name: test-cluster
gpus_per_node: 2
cpus_per_node: 8
mpi: pmi2
env: {MASTER_ADDR: 127.0.0.1}
SITE

train() { # train TRAINER GPUS_PER_RANK. The cluster's GPUs are stand-ins: ranks are mapped to them, and compute on the CPU.
  .venv/bin/hpcpar submit "jobs/fashion-$1.yaml" --site "$work/site.yaml" --out "$work/$1" --wait \
    --set data.root=/usr/share/datasets/fashion-mnist --set train.device=cpu --set "resources.gpus_per_rank=$2"
}
train spatial-pipeline 1/2
train averaging 1
train dbs 1
