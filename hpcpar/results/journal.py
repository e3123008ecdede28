"""The append-only record of a run: one JSON object on each line. `metrics.h5` is made from it.

It has one writer at a time, because appending from two nodes is not safe on network file systems.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

Record = dict[str, Any]


class Journal:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0  # the end of the last whole line that was read or written

    def read_new(self) -> list[Record]:
        """The records since the last call. A last line that is still being written, or was torn, is left out."""
        try:
            with self._path.open("rb") as file:
                file.seek(self._offset)
                content = file.read()
        except FileNotFoundError:
            return []
        whole = content[: content.rfind(b"\n") + 1]
        self._offset += len(whole)
        return [json.loads(line) for line in whole.splitlines()]

    def append(self, records: Iterable[Record], durable: bool = False) -> None:
        """Write after the last whole line, over a torn one. The caller has read all that is there."""
        content = "".join(f"{json.dumps(record)}\n" for record in records).encode()
        with self._path.open("ab") as file:
            if file.tell() > self._offset:
                file.truncate(self._offset)
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        self._offset += len(content)
