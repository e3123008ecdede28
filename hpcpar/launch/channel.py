"""The supervisor's end of its channel to the ranks: a TCP connection from each, carrying lines of JSON.

Launchers differ in how they forward signals and report deaths. A connection behaves alike under all of them: the
supervisor learns at once which rank died first, and a rank leaves at once when the supervisor hangs up or is killed.
`runtime.channel` is the other end.
"""

from __future__ import annotations

import contextlib
import json
import os
import resource
import secrets
import selectors
import socket
from dataclasses import dataclass, field
from typing import Any

from hpcpar.config.errors import InputError

Message = dict[str, Any]

_MOST_FROM_A_STRANGER = 4096  # bytes


@dataclass
class _Connection:
    socket: socket.socket
    unread: bytearray = field(default_factory=bytearray)
    rank: int | None = None  # known once it has shown the token


class Channel:
    def __init__(self, nodes: int) -> None:
        """Listen on a port that the system picks, so that jobs on one node never collide."""
        # A node's own name may resolve to loopback on that node alone, so with only a name we listen everywhere.
        listen = os.environ.get("MASTER_ADDR", "") if nodes > 1 else "127.0.0.1"
        self.address = listen or socket.gethostname()
        self._token = secrets.token_hex(16)
        try:
            self._server = socket.create_server((listen, 0), backlog=socket.SOMAXCONN)
        except OSError as error:
            message = (
                f"Cannot listen on {listen!r}: {error.strerror}. Set it to one IPv4 address of the job's first node."
            )
            raise InputError(message, "MASTER_ADDR") from None
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._server, selectors.EVENT_READ)
        self._connections: dict[socket.socket, _Connection] = {}
        with contextlib.suppress(ValueError, OSError):  # the usual soft limit is 1,024 open files
            most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    @property
    def contact(self) -> Message:
        """What a rank needs to connect. The token keeps other users of the cluster out."""
        return {"address": self.address, "port": self._server.getsockname()[1], "token": self._token}

    def receive(self, timeout: float) -> list[tuple[int, Message]]:
        """New messages with their senders. The end of a connection arrives as the message `gone`."""
        messages: list[tuple[int, Message]] = []
        for key, _ in self._selector.select(timeout):
            if key.data is None:
                self._accept()
            else:
                self._read(key.data, messages)
        return messages

    def send(self, rank: int | None, message: Message) -> None:
        for connection in self._connections.values():
            if connection.rank is not None and rank in (None, connection.rank):
                with contextlib.suppress(OSError):  # its death will be read soon
                    connection.socket.sendall(json.dumps(message).encode() + b"\n")

    def send_to_all(self, message: Message) -> None:
        self.send(None, message)

    def close(self) -> None:
        """Hang up, which tells every rank to leave."""
        for connection in list(self._connections.values()):
            self._drop(connection)
        self._selector.close()
        self._server.close()

    def _accept(self) -> None:
        with contextlib.suppress(ConnectionError):
            connection = _Connection(self._server.accept()[0])
            self._connections[connection.socket] = connection
            self._selector.register(connection.socket, selectors.EVENT_READ, connection)

    def _drop(self, connection: _Connection) -> None:
        self._selector.unregister(connection.socket)
        self._connections.pop(connection.socket).socket.close()

    def _read(self, connection: _Connection, messages: list[tuple[int, Message]]) -> None:
        try:
            received = connection.socket.recv(1 << 20)
        except OSError:
            received = b""
        *lines, connection.unread = (connection.unread + received).split(b"\n")
        if connection.rank is None and lines:
            connection.rank = self._introduced(lines[0])
        if connection.rank is not None:
            messages += [(connection.rank, json.loads(line)) for line in lines]
            if not received:
                messages.append((connection.rank, {"kind": "gone"}))
                self._drop(connection)
        elif lines or not received or len(connection.unread) > _MOST_FROM_A_STRANGER:
            self._drop(connection)

    def _introduced(self, line: bytearray) -> int | None:
        try:
            hello = json.loads(line)
            return int(hello["rank"]) if secrets.compare_digest(hello["token"], self._token) else None
        except (ValueError, KeyError, TypeError, RecursionError):
            return None
