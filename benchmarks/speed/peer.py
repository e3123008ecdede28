"""The program of a peer's rank: `python -m benchmarks.speed.peer ORDERS`, where the orders are JSON."""

from __future__ import annotations

import importlib
import json
import sys
from pathlib import Path
from typing import Any

from benchmarks.speed.case import Case
from hpcpar.runtime.startup import importing_torch, tune_allocator


def main(orders: dict[str, Any]) -> None:
    if orders["tuned"]:
        tune_allocator(tiled=orders["tiled"])
    with importing_torch():
        from benchmarks.speed.rank import Rank

        module, _, name = orders["loop"].partition(":")
        loop = getattr(importlib.import_module(f"benchmarks.speed.{module}"), name)
    loop(Rank(Case(**orders["case"]), Path(orders["folder"]), orders))


if __name__ == "__main__":
    main(json.loads(sys.argv.pop()))
