# LUMI-G, from its documentation of 2024.
# It has not been run there: try it with `hpcpar site test lumi`.
name: lumi
description: LUMI-G
source: https://docs.lumi-supercomputer.eu

account_required: true
account_pattern: project_[0-9]+

gpus_per_node: 8
gpu_request: per_node
gpu_vendor: amd
gpu_memory: 60G
cpus_per_node: 56

env:
  NCCL_SOCKET_IFNAME: hsn # a prefix, which gloo would not take
  NCCL_NET_GDR_LEVEL: 3
  CXI_FORK_SAFE: 1
node_env: # MIOpen's cache must be on a node's own disk
  MIOPEN_USER_DB_PATH: /tmp/miopen-$SLURM_JOB_ID
  MIOPEN_CUSTOM_CACHE_DIR: /tmp/miopen-$SLURM_JOB_ID

targets:
  standard-g: &standard
    partition: standard-g
    max_time: 48h
    max_nodes: 1024
    whole_nodes: true
    charge_rate: 4
    charge_unit: GPU-hours
  small-g: # its rate is unconfirmed, so costs count each of a node's 8 devices as a GPU
    partition: small-g
    max_time: 72h
    max_nodes: 4
  dev-g: # as is this one's
    partition: dev-g
    max_time: 3h
  # standard-g with the ranks in a container. Export SIF as your image, and SINGULARITY_BIND as your data's folder.
  singularity:
    <<: *standard
    container: singularity run --bind {run} $SIF
    python: python
    mpi: pmi2
