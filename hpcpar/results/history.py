"""What a journal's records add up to. There are four kinds:

attributes   facts about the run, such as its experiment or its cuts
start        an attempt begins
rows         new rows of one table
end          the attempt is over, or the job was lost before one began
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from hpcpar.results.journal import Record
from hpcpar.results.tables import TABLES, Row

FINAL_STATES = ("completed", "failed", "cancelled")


class History:
    def __init__(self) -> None:
        self.attributes: dict[str, Any] = {"state": "pending"}
        self.columns = {table: _empty(table) for table in TABLES}

    @property
    def state(self) -> str:
        return str(self.attributes["state"])

    def length(self, table: str) -> int:
        return len(next(iter(self.columns[table].values())))

    def rows(self, table: str, start: int = 0) -> list[Row]:
        columns = self.columns[table]
        values = zip(*(column[start:] for column in columns.values()), strict=True)
        return [dict(zip(columns, row, strict=True)) for row in values]

    def apply(self, records: Iterable[Record]) -> None:
        for record in records:
            match record["kind"]:
                case "attributes":
                    self.attributes.update(record["values"])
                case "rows":
                    self._extend(record["table"], record["rows"])
                case "start":
                    self._start(record["attempt"])
                case "end":
                    self._end(record)

    def _extend(self, table: str, rows: list[Row]) -> None:
        for name, column in TABLES[table].items():
            self.columns[table][name].extend(row.get(name, column.missing) for row in rows)

    def _start(self, attempt: Row) -> None:
        if self.state == "running":
            self.columns["attempts"]["reason"][-1] = "lost"
        # An attempt trains from the first step, so its rows take the place of the last one's.
        self.columns.update({table: _empty(table) for table in TABLES if table != "attempts"})
        self._extend("attempts", [attempt])
        self.attributes.update(state="running", error="")

    def _end(self, record: Record) -> None:
        if self.state == "running":
            self.columns["attempts"]["ended"][-1] = record["time"]
            self.columns["attempts"]["reason"][-1] = record["reason"]
        self.attributes.update(state=record["state"], error=record["error"])


def _empty(table: str) -> dict[str, list[Any]]:
    return {name: [] for name in TABLES[table]}
