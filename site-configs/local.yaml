# This machine, in the foreground, without Slurm. `--local` is short for `--site local`.
name: local
description: This machine, without Slurm
launcher: local
