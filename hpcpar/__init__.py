"""Exact parallel PyTorch training as Slurm batch jobs.

The public interface is the `hpcpar` command, the YAML files, the run directory and `hpcpar.tiling`.
Every other module is private.
"""

__version__ = "0.1.0"
