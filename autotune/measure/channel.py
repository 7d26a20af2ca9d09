"""Messages between the tuner and a worker: JSON, with bytes carried beside it as they are."""

import io
import json
import socket
import struct
from collections.abc import Callable
from typing import Any

_LENGTH = struct.Struct("<Q")
_BYTES = "$bytes"


def send(connection: socket.socket, message: object) -> None:
    for part in _parts(message):
        connection.sendall(part, socket.MSG_NOSIGNAL)


def receive(connection: socket.socket) -> Any:
    """The next message. Raises EOFError if the other side has gone."""
    return _parse(lambda length: _read(connection, length))


def pack(message: object) -> bytes:
    return b"".join(_parts(message))


def unpack(data: bytes) -> Any:
    return _parse(io.BytesIO(data).read)


def _parts(message: object) -> list[bytes | bytearray]:
    blobs: list[bytes | bytearray] = []

    def set_aside(blob: bytes | bytearray) -> dict[str, int]:
        blobs.append(blob)
        return {_BYTES: len(blob)}

    text = json.dumps(message, default=set_aside).encode()
    return [_LENGTH.pack(len(text)) + text, *blobs]


def _parse(read: Callable[[int], bytes | bytearray]) -> Any:
    def fetch(value: dict[str, Any]) -> object:
        return bytes(read(value[_BYTES])) if value.keys() == {_BYTES} else value

    (length,) = _LENGTH.unpack(read(_LENGTH.size))
    return json.loads(read(length), object_hook=fetch)


def _read(connection: socket.socket, length: int) -> bytearray:
    data = bytearray(length)
    rest = memoryview(data)
    while rest:
        count = connection.recv_into(rest)
        if not count:
            raise EOFError
        rest = rest[count:]
    return data
