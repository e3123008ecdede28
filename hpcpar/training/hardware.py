"""What the ranks compute on, for the attribute `devices`."""

from __future__ import annotations

import contextlib
import json
import platform
import re
import socket
from pathlib import Path

import torch

from hpcpar.runtime.world import World


def describe_devices(world: World) -> str:
    """All ranks call it together."""
    gpu = torch.cuda.get_device_properties(world.device) if world.device.type == "cuda" else None
    found = world.gather((socket.gethostname(), gpu.name if gpu else _processor(), gpu.total_memory if gpu else 0))
    names: dict[str, set[str]] = {}
    for host, name, _ in found:
        names.setdefault(host, set()).add(name)
    devices: dict[str, object] = {"hosts": {host: ", ".join(sorted(each)) for host, each in names.items()}}
    if gpu:
        devices["gpu_memory_bytes"] = min(memory for _, _, memory in found)
        devices["rocm" if torch.version.hip else "cuda"] = torch.version.hip or torch.version.cuda
    if world.binding.backend == "nccl":
        devices["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    return json.dumps(devices)


def _processor() -> str:
    with contextlib.suppress(OSError):
        if named := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return named[1].strip()
    return f"{platform.processor() or platform.machine()} CPU"
