"""What must be set before torch is imported, and a quicker way to import it."""

import ctypes
import gc
import importlib
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_MALLOC = {  # glibc's variable, its number for mallopt, and our value
    "MALLOC_MMAP_THRESHOLD_": (-3, 4 * 2**20),
    "MALLOC_TRIM_THRESHOLD_": (-1, 256 * 2**20),
}


def tune_allocator(tiled: bool) -> None:
    """For tensors on the CPU. What the user has set in the environment stays."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages: page faults dominate large tensors
    # Left alone, glibc puts blocks of up to 32 MiB on its heap, where tiles and their slightly larger padded copies
    # leave holes that can triple a rank's memory. Avoiding that costs some speed, so only tiled ranks do.
    if tiled and platform.libc_ver()[0] == "glibc" and not _MALLOC.keys() & os.environ.keys():
        for option, value in _MALLOC.values():
            ctypes.CDLL(None).mallopt(option, value)


@contextmanager
def importing_torch() -> Iterator[None]:
    """Import, with the garbage collector kept off torch's objects: walking them takes 40% of the import's time."""
    gc.disable()
    try:
        importlib.import_module("torch._dynamo")  # the first optimiser would import it
        yield
    finally:
        gc.freeze()
        gc.enable()
