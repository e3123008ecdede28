"""A rank's end of its channel to the supervisor. `launch.channel` is the other end."""

from __future__ import annotations

import json
import queue
import signal
import socket
import sys
import threading
import traceback
from typing import Any, NoReturn

from hpcpar.runtime.errors import RunError
from hpcpar.runtime.gate import Gate
from hpcpar.runtime.leaving import leave

_PULSE_EVERY = 1.0
_MOST_FRAMES = 60


class Channel:
    def __init__(self, contact: dict[str, Any], rank: int) -> None:
        address = contact["address"], contact["port"]
        try:
            self._socket = socket.create_connection(address, timeout=20)
        except OSError as error:
            raise RunError(
                f"Rank {rank} on {socket.gethostname()} cannot reach the job's first node at {address[0]}: {error}. "
                "In the site file, set master_address to a name or address of that node that the others can reach."
            ) from None
        self._socket.settimeout(None)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._inbox: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self._sending = threading.Lock()
        self._terminated = threading.Event()
        self.gate = Gate()
        self.send("hello", token=contact["token"], rank=rank, host=socket.gethostname())
        threading.Thread(target=self._listen, name="supervisor", daemon=True).start()
        threading.Thread(target=self._pulse, name="pulse", daemon=True).start()
        # Slurm signals every process. To save, all ranks must stop at one step, so this is left to the supervisor.
        signal.signal(signal.SIGTERM, lambda *_: self._terminated.set())

    def send(self, kind: str, **content: Any) -> None:
        line = json.dumps({"kind": kind, **content}).encode() + b"\n"
        try:
            with self._sending:
                self._socket.sendall(line)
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
                match json.loads(line):
                    case {"kind": "hold"}:
                        self.send("held", place=self.gate.hold())
                    case {"kind": "release", "place": place, "stop": stop}:
                        self.gate.release(place, stop)
                    case message:
                        self._inbox.put(message)
        finally:
            leave(1)

    def _pulse(self) -> None:
        """The stack goes with every pulse, since a rank that is frozen can no longer be asked for it."""
        while True:
            if self._terminated.wait(_PULSE_EVERY):
                self._terminated.clear()
                self.send("terminated")
            frames = traceback.walk_stack(sys._current_frames().get(threading.main_thread().ident or 0))
            stack = [f"{frame.f_code.co_filename}:{line} in {frame.f_code.co_name}" for frame, line in frames]
            self.send("pulse", **self.gate.pulse(), stack=stack[:_MOST_FRAMES][::-1])
