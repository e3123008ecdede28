"""The site file: what a cluster is like. docs/sites.md describes every key."""

from __future__ import annotations

import os
import re
import shlex
from datetime import timedelta
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field

from hpcpar.config.errors import InputError, suggest
from hpcpar.config.reader import read_document
from hpcpar.config.schema import Section, validate
from hpcpar.config.shipped import shipped
from hpcpar.config.values import Count, Line, Moments, Whole, one_of, one_or_more

_OF_THE_NODES = ("MASTER_", "GLOO_", "NCCL_", "MPI", "OMPI_", "I_MPI_", "HYDRA_", "UCX_", "FI_")


def _variable(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError(f"{name!r} cannot name a variable. Use letters, digits and underscores.")
    return name


def _directive(option: str) -> str:
    if not re.fullmatch(r"--[a-z][a-z-]*(=.+)?", option):
        raise ValueError(f"{option!r} is not one long option of sbatch. Write it as --qos=debug or --exclusive.")
    return option


def _command(text: str) -> str:
    try:
        shlex.split(text)
    except ValueError as error:
        raise ValueError(f"{error}. Quote the command as you would in a shell.") from None
    return text


class Site(Section):
    name: Line
    partition: Line | None = None
    account: Line | None = None
    gpus_per_node: Whole = 0
    gpu_request: Annotated[str, one_of("per_node", "per_task", "gres", "none")] = "per_node"
    cpus_per_node: Count | None = None
    launcher: Annotated[Line, AfterValidator(_command)] = "srun"
    mpi: Line | None = None
    gpu_aware_mpi: bool = False
    continuation: Annotated[str, one_of("requeue", "chain", "none")] = "requeue"
    chain_length: Annotated[Count, Field(le=1000)] = 4
    warning: Moments = timedelta(minutes=2)
    directives: Annotated[list[Annotated[Line, AfterValidator(_directive)]], one_or_more] = Field(default_factory=list)
    setup: Annotated[list[str], one_or_more] = Field(default_factory=list)
    env: dict[Annotated[str, AfterValidator(_variable)], str] = Field(default_factory=dict)

    @property
    def is_local(self) -> bool:
        return self.launcher == "local"

    @property
    def portable_env(self) -> dict[str, str]:
        """The variables that also make sense on this machine: those that do not describe the nodes' network or MPI."""
        return {name: value for name, value in self.env.items() if not name.startswith(_OF_THE_NODES)}

    @property
    def uses_mpirun(self) -> bool:
        """Whether the launcher is an MPI library's own, by name or by path, with hpcpar choosing its options."""
        words = shlex.split(self.launcher)
        return len(words) == 1 and Path(words[0]).name.startswith(("mpirun", "mpiexec"))


def read_site(name_or_file: str | Path, account: str | None = None) -> Site:
    """A site file of the user's, or a shipped one by its name."""
    known = {path.stem: path for path in sorted(shipped("site-configs").glob("*.yaml"))}
    path = known.get(str(name_or_file).lower(), Path(os.path.expanduser(name_or_file)))
    if not os.path.exists(path):
        advice = suggest(str(name_or_file), known)
        raise InputError(f"This is neither a file nor a shipped site. {advice}", place=f"--site {name_or_file}")
    document = read_document(path)
    site = validate(Site, document)
    if site.uses_mpirun and site.gpu_request == "per_task":
        message = "mpirun starts one task on a node, so all its ranks would get that task's GPU. Use per_node."
        raise InputError(message, "gpu_request", document.place_of("gpu_request"))
    if account is not None and (not account.strip() or not account.isprintable()):
        raise InputError(f"Expected one line of text, but got {account!r}.", place="--account")
    return site if account is None else site.model_copy(update={"account": account})
