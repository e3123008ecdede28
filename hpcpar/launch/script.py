"""The batch script. `submit` and `render` both use it, so what a user reads is what is submitted."""

from __future__ import annotations

import re
import shlex
import sys
import zlib
from datetime import timedelta
from pathlib import Path

import jinja2

from hpcpar.config.experiment import Experiment
from hpcpar.config.placement import Placement
from hpcpar.config.shipped import shipped
from hpcpar.config.site import Site
from hpcpar.config.values import slurm_time
from hpcpar.results.run_directory import RunDirectory, slug

_LONGEST_WARNING = timedelta(seconds=65535)  # that Slurm takes


def render_script(experiment: Experiment, site: Site, placement: Placement, run: RunDirectory) -> str:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(shipped("templates")),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters["quote"] = lambda value: shlex.quote(str(value))
    return templates.get_template("job.sbatch.j2").render(
        directives=_directives(experiment, site, placement, run), site=site, run=run.path, python=sys.executable
    )


def _directives(experiment: Experiment, site: Site, placement: Placement, run: RunDirectory) -> list[str]:
    chained = site.continuation == "chain"
    options: dict[str, object] = {
        "--job-name": slug(experiment.name) + f"-{zlib.crc32(bytes(run.path)):08x}" * chained,
        "--account": site.account,
        "--partition": site.partition,
        "--time": slurm_time(experiment.resources.time),
        "--nodes": placement.nodes,
        "--ntasks": 1 if site.is_local else placement.ranks,
        "--ntasks-per-node": 1 if site.is_local else placement.ranks_per_node,
        "--cpus-per-task": placement.cpus_per_rank or placement.ranks,
        **_gpu_request(site, placement),
        "--output": _log_pattern(run.job_log),
        "--open-mode": "append",
        "--signal": f"B:USR2@{warning_seconds(experiment, site)}",
        "--requeue": (site.continuation == "requeue" and experiment.checkpoint.enabled) or None,
        "--no-requeue": not experiment.checkpoint.enabled or None,
        "--dependency": "singleton" if chained else None,  # jobs of one name then run one after another
    }
    for directive in site.directives:
        name, equals, value = directive.partition("=")
        options[name] = value if equals else True
    return [
        name if value is True else f"{name}={_quote(str(value))}"
        for name, value in options.items()
        if value is not None
    ]


def warning_seconds(experiment: Experiment, site: Site) -> int:
    return min(site.warning, experiment.resources.time / 4, _LONGEST_WARNING).seconds


def _gpu_request(site: Site, placement: Placement) -> dict[str, object]:
    asks_itself = any(re.match(r"--gpus|--gres=(.*,)?gpu", directive) for directive in site.directives)
    if site.is_local or asks_itself or not placement.gpus_per_node:
        return {}
    requests: dict[str, dict[str, object]] = {
        "per_node": {"--gpus-per-node": placement.gpus_per_node},
        "gres": {"--gres": f"gpu:{placement.gpus_per_node}"},
        "per_task": {"--gpus-per-task": 1},
        "none": {},
    }
    return requests[site.gpu_request]


def _log_pattern(path: Path) -> str:
    """Slurm expands `%` in a log's path, unless the path has a backslash; then it strips backslashes instead."""
    text = str(path)
    return text.replace("\\", "\\\\") if "\\" in text else text.replace("%", "%%")


def _quote(value: str) -> str:
    """sbatch splits a directive like a shell, except that a backslash escapes even inside single quotes."""
    return shlex.quote(value.replace("\\", "\\\\"))
