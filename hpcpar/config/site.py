"""The site file: what a cluster is like. docs/sites.md describes every key."""

from __future__ import annotations

import difflib
import os
import re
import shlex
import string
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from hpcpar.config.errors import InputError
from hpcpar.config.reader import Document, read_document
from hpcpar.config.schema import Section, validate
from hpcpar.config.site_files import SiteFile, config_folder
from hpcpar.config.site_values import (
    Command,
    Directive,
    Expandable,
    Option,
    Pattern,
    Signal,
    TimeByNodes,
    Variable,
    Word,
)
from hpcpar.config.values import Bytes, Count, Line, Moments, Whole, one_of, one_or_more

_OF_THE_NODES = ("MASTER_", "GLOO_", "NCCL_", "MPI", "OMPI_", "I_MPI_", "HYDRA_", "UCX_", "FI_")


class Site(Section):
    """One target of one cluster, with all that it extends folded in."""

    name: Line
    target: Line | None = None
    description: Line | None = None
    source: Line | None = None

    partition: Line | None = None
    qos: Line | None = None
    constraint: Line | None = None
    account: Line | None = None
    directives: Annotated[list[Directive], one_or_more] = Field(default_factory=list)
    omit_directives: Annotated[list[Option], one_or_more] = Field(default_factory=list)

    gpus_per_node: Whole = 0
    gpu_request: Annotated[str, one_of("per_node", "per_task", "gres", "none")] = "per_node"
    gpu_type: Word | None = None  # Slurm's name for them, which goes into the request
    gpu_vendor: Annotated[str, one_of("nvidia", "amd")] | None = None
    gpu_memory: Bytes | None = None
    cpus_per_node: Count | None = None
    memory_per_node: Bytes | None = None

    max_time: TimeByNodes | None = None  # from so many nodes on
    max_nodes: Count | None = None
    account_required: bool = False
    account_pattern: Pattern | None = None
    allows_chains: bool = True
    whole_nodes: bool = False
    charge_rate: Annotated[float, Field(ge=0)] | None = None  # for an hour of one whole node
    charge_unit: Line = "units"

    launcher: Command = "srun"
    launcher_args: Annotated[list[Command], one_or_more] = Field(default_factory=list)
    mpi: Line | None = None
    gpu_aware_mpi: bool = False
    master_address: Expandable | None = None
    interfaces: Annotated[list[Word], one_or_more] = Field(default_factory=list)

    setup: Annotated[list[str], one_or_more] = Field(default_factory=list)
    env: dict[Variable, str] = Field(default_factory=dict)
    node_env: dict[Variable, Expandable] = Field(default_factory=dict)
    python: Line | None = None
    container: Command | None = None

    continuation: Annotated[str, one_of("requeue", "chain", "none")] = "requeue"
    chain_length: Annotated[Count, Field(le=1000)] = 4
    warning: Moments = timedelta(minutes=2)
    warning_signal: Signal = "usr2"

    data_dir: Line | None = None
    runs_dir: Line | None = None
    offline: bool = False
    template: str | None = None  # the text, not the file

    @property
    def label(self) -> str:
        return f"{self.name}:{self.target}" if self.target else self.name

    @property
    def is_local(self) -> bool:
        return self.launcher == "local"

    @property
    def gpu_option(self) -> str | None:
        return {"per_node": "--gpus-per-node", "gres": "--gres", "per_task": "--gpus-per-task"}.get(self.gpu_request)

    @property
    def portable_env(self) -> dict[str, str]:
        """The variables that also make sense on this machine: those that do not describe the nodes' network or MPI."""
        return {name: value for name, value in self.env.items() if not name.startswith(_OF_THE_NODES)}

    @property
    def uses_mpirun(self) -> bool:
        """Whether the launcher is an MPI library's own, by name or by path, with hpcpar choosing its options."""
        words = shlex.split(self.launcher)
        return len(words) == 1 and Path(words[0]).name.startswith(("mpirun", "mpiexec"))

    def folder(self, kind: Literal["data", "runs"]) -> Path | None:
        """Expanded only now, so that a site can be read on machines that lack its variables."""
        text = self.data_dir if kind == "data" else self.runs_dir
        return None if text is None else Path(self.expand(text, f"{kind}_dir"))

    def expand(self, text: str, key: str) -> str:
        """`~`, `$NAME` and `${NAME}` in one word, from this process's variables."""
        try:
            return os.path.expanduser(string.Template(text).substitute(os.environ))
        except KeyError as error:
            message = f"The variable {error.args[0]} is not set. Set it, or write $$ for a dollar sign."
        except ValueError:
            message = f"Only $NAME and ${{NAME}} are expanded in {text!r}. Write $$ for a dollar sign."
        raise InputError(message, key, f"site {self.label}")


class _Defaults(Section):
    site: Line | None = None
    account: Line | None = None


def default_site() -> str | None:
    return _default_site()[0]


def read_site(name_or_file: str | Path | None, account: str | None = None) -> Site:
    """`NAME` or `FILE`, with or without `:TARGET`. None is the user's default site, or else `generic`."""
    text, place = _default_site() if name_or_file is None else (str(name_or_file), f"--site {name_or_file}")
    site = site_in(SiteFile.find("generic" if text is None else text, place).flattened())
    if account is not None or site.is_local:
        return _charging(site, account, "--account")
    account = os.environ.get("HPCPAR_ACCOUNT") or site.account or _defaults().account
    return _charging(site, account, "HPCPAR_ACCOUNT")


def read_stored_site(path: Path, account: str | None = None) -> Site:
    """A run's own copy, which the user's defaults and other files no longer reach."""
    return _charging(site_in(read_document(path)), account, "--account")


def site_in(document: Document) -> Site:
    with document.locating():
        for key in document.data.keys() - Site.model_fields.keys():
            if meant := difflib.get_close_matches(key, ("extends", "targets"), n=1, cutoff=0.8):
                raise InputError(f"Unknown key. Did you mean {meant[0]}?", key)
        site = validate(Site, document)
        if site.uses_mpirun and site.gpu_request == "per_task":
            message = "mpirun starts one task on a node, so all its ranks would get that task's GPU. Use per_node."
            raise InputError(message, "gpu_request")
        for directive in site.directives:
            if (option := directive.partition("=")[0]) in site.omit_directives:
                raise InputError(f"{site.name} does not take {option}: see omit_directives. Remove it.", "directives")
        for name in site.env.keys() & site.node_env.keys():
            message = f"env sets {name} too. Keep one; `{name}: null` drops an inherited one."
            raise InputError(message, f"node_env.{name}")
        # srun can ask for a task's GPU itself. Any other request must be in the script.
        lost = site.gpu_option in site.omit_directives and (site.gpu_request, site.launcher) != ("per_task", "srun")
        if lost and site.gpus_per_node:
            message = f"This needs {site.gpu_option}, which omit_directives forbids. Choose another way, or none."
            raise InputError(message, "gpu_request")
    return site


def _charging(site: Site, account: str | None, place: str) -> Site:
    if account is not None and (not account.strip() or not account.isprintable()):
        raise InputError(f"Expected one line of text, but got {account!r}.", place=place)
    return site if account is None else site.model_copy(update={"account": account})


def _defaults() -> _Defaults:
    path = config_folder() / "config.yaml"
    try:
        return validate(_Defaults, read_document(path)) if os.path.exists(path) else _Defaults()
    except InputError as error:
        if error.problems[0].message == "The file is empty.":  # as it is when its lines are commented out
            return _Defaults()
        raise


def _default_site() -> tuple[str | None, str]:
    """With the place that names it. A file named in config.yaml is relative to that."""
    if text := os.environ.get("HPCPAR_SITE"):
        return text, f"HPCPAR_SITE={text}"
    text = _defaults().site
    if text and re.search(r"/|\.ya?ml(:|$)", text):
        text = str(config_folder() / os.path.expanduser(text))
    return text, f"{config_folder() / 'config.yaml'}: site"
