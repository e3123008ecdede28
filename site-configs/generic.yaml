# Any Slurm cluster: one node of its default partition, without GPUs.
# To describe your own cluster, copy this file, fill it in and pass it with --site.
name: generic

# partition: gpu
# account: my-project
# gpus_per_node: 4
# gpu_request: per_node          # or per_task, gres, none
# cpus_per_node: 64

launcher: srun                   # or mpirun, or a command such as "ibrun -n {ranks}"
# mpi: pmix                      # srun's --mpi, for averaging: pmix for Open MPI, pmi2 for MPICH

# directives: [--qos=normal, --mem=0]
# setup: [module load python]
# env: {NCCL_SOCKET_IFNAME: ib0}
