"""A rank's end of its channel to the supervisor. `launch.channel` is the other end."""

from __future__ import annotations

import json
import queue
import socket
import threading
from typing import Any, NoReturn

from hpcpar.runtime.errors import RunError
from hpcpar.runtime.leaving import leave


class Channel:
    def __init__(self, contact: dict[str, Any], rank: int) -> None:
        address = contact["address"], contact["port"]
        try:
            self._socket = socket.create_connection(address, timeout=20)
        except OSError as error:
            raise RunError(
                f"Rank {rank} on {socket.gethostname()} cannot reach the job's first node at {address[0]}: {error}. "
                "In the site's setup lines, export MASTER_ADDR as an address of that node that the others can reach."
            ) from None
        self._socket.settimeout(None)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._inbox: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self.send("hello", token=contact["token"], rank=rank, host=socket.gethostname())
        threading.Thread(target=self._listen, name="supervisor", daemon=True).start()

    def send(self, kind: str, **content: Any) -> None:
        try:
            self._socket.sendall(json.dumps({"kind": kind, **content}).encode() + b"\n")
        except OSError:
            leave(1)

    def receive(self) -> dict[str, Any]:
        return self._inbox.get()

    def fail(self, text: str, echo: bool) -> NoReturn:
        """Report an error, and stay until the supervisor hangs up: leaving first would set off errors in the peers."""
        self.send("failure", text=text, echo=echo)
        threading.Event().wait(20)
        leave(1)

    def _listen(self) -> None:
        """A thread, because the main one may be blocked in a collective, where no signal handler would run."""
        try:
            for line in self._socket.makefile("rb"):
                self._inbox.put(json.loads(line))
        finally:
            leave(1)
