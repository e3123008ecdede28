"""Exact parallel PyTorch training as Slurm batch jobs.

The public interface is the `hpcpar` command, the YAML files and the run directory. Every module here is private.
"""

__version__ = "0.1.0"
