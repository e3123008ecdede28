"""The append-only record of a run: one JSON object on each line. `metrics.h5` is made from it.

It has one writer at a time, because appending from two nodes is not safe on network file systems.
"""

from __future__ import annotations

import contextlib
import io
import json
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hpcpar.results.atomic import replacing

Record = dict[str, Any]


class Journal:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0  # the end of the last whole line that was read or written
        self._file: io.FileIO | None = None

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

    def take_over(self, scratch: Path) -> None:
        """Go on in a copy of the file. An earlier writer that still runs keeps the old one, which no one reads."""
        with contextlib.suppress(OSError), replacing(self._path, scratch) as copy:  # on a full disk, do without
            shutil.copyfile(self._path, copy)
        self._file = self._path.open("ab", buffering=0)

    def append(self, records: Iterable[Record], durable: bool = False) -> None:
        """Write after the last whole line, over a torn one. The caller has read all that is there."""
        content = "".join(f"{json.dumps(record)}\n" for record in records).encode()
        with contextlib.nullcontext(self._file) if self._file else self._path.open("ab", buffering=0) as file:
            if file.seek(0, os.SEEK_END) > self._offset:
                file.truncate(self._offset)
            left = memoryview(content)
            while left:
                left = left[file.write(left) :]
            if durable:
                os.fsync(file.fileno())
        self._offset += len(content)
