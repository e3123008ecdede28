# This machine, in the foreground, without Slurm. `--local` is short for `--site local`.
name: local
launcher: local
