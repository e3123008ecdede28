"""A quicker start for the programs that import torch."""

import gc
import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing_torch() -> Iterator[None]:
    """Import, with the garbage collector kept off torch's objects: walking them takes 40% of the import's time."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages: on a CPU, page faults dominate large tensors
    gc.disable()
    try:
        importlib.import_module("torch._dynamo")  # the first optimiser would import it
        yield
    finally:
        gc.freeze()
        gc.enable()
