"""Messages between the tuner and a worker: JSON, with bytes carried beside it as they are."""

import json
import socket
import struct
from typing import Any

_LENGTH = struct.Struct("<Q")
_BYTES = "$bytes"


def send(connection: socket.socket, message: object) -> None:
    blobs: list[bytes | bytearray] = []

    def set_aside(blob: bytes | bytearray) -> dict[str, int]:
        blobs.append(blob)
        return {_BYTES: len(blob)}

    text = json.dumps(message, default=set_aside).encode()
    for part in (_LENGTH.pack(len(text)) + text, *blobs):
        connection.sendall(part, socket.MSG_NOSIGNAL)


def receive(connection: socket.socket) -> Any:
    """The next message. Raises EOFError if the other side has gone."""

    def fetch(value: dict[str, Any]) -> object:
        return bytes(_read(connection, value[_BYTES])) if value.keys() == {_BYTES} else value

    (length,) = _LENGTH.unpack(_read(connection, _LENGTH.size))
    return json.loads(_read(connection, length), object_hook=fetch)


def _read(connection: socket.socket, length: int) -> bytearray:
    data = bytearray(length)
    rest = memoryview(data)
    while rest:
        count = connection.recv_into(rest)
        if not count:
            raise EOFError
        rest = rest[count:]
    return data
