"""Takes the large tensors' bytes out of a serialized model, before protobuf would copy them."""

from collections.abc import Iterator
from typing import NamedTuple

from tensorsched.frontends.onnx.limits import NESTING
from tensorsched.frontends.onnx.messages import pb

_LEAST_BYTES = 4096
# The way to the tensors: for each kind of message, the kinds in its fields, by their numbers.
_INSIDE = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
}
# raw_data, and float_data and double_data, whose packed form is the same.
_ELEMENTS = {4, 9, 10}
_FIXED_BYTES = {1: 8, 5: 4}


class _Field(NamedTuple):
    """Offsets in the file. Only a field that has a length has anything from `payload` on."""

    number: int
    start: int
    payload: int
    end: int


def without_weights(data: memoryview, location: str) -> bytes:
    """The model in `data`, with its large tensors as external data in the file `location`.

    Raises a ValueError for bytes that are no message.
    """
    return _message(data, location, "model", _Field(0, 0, 0, len(data)), 0)


def _message(data: memoryview, location: str, kind: str, own: _Field, depth: int) -> bytes:
    """The payload of the field `own`, which is a message of this `kind`."""
    start, end = own.payload, own.end
    fields = list(_fields(data, start, end))
    if kind == "tensor":
        return _tensor(data, fields, location)
    parts: list[bytes | memoryview] = []
    for field in fields:
        inner = _INSIDE[kind].get(field.number)
        if inner and field.end - field.payload >= _LEAST_BYTES and depth < 3 * NESTING:
            parts.append(data[start : field.start])
            body, start = _message(data, location, inner, field, depth + 1), field.end
            parts += [_encoded(field.number << 3 | 2), _encoded(len(body)), body]
    return b"".join([*parts, data[start:end]])


def _tensor(data: memoryview, fields: list[_Field], location: str) -> bytes:
    start, end = fields[0].start, fields[-1].end
    held = [field for field in fields if field.number in _ELEMENTS]
    if len(held) != 1 or held[0].end - held[0].payload < _LEAST_BYTES:
        return bytes(data[start:end])
    (field,) = held
    place = {"location": location, "offset": field.payload, "length": field.end - field.payload}
    entries = [pb.StringStringEntryProto(key=key, value=str(value)) for key, value in place.items()]
    pointer = pb.TensorProto(data_location=pb.TensorProto.EXTERNAL, external_data=entries)
    return b"".join([data[start : field.start], data[field.end : end], pointer.SerializeToString()])


def _fields(data: memoryview, position: int, end: int) -> Iterator[_Field]:
    while position < end:
        start = position
        tag, position = _varint(data, position, end)
        length, form = 0, tag & 7
        if form in _FIXED_BYTES:
            position += _FIXED_BYTES[form]
        elif form == 0:
            _, position = _varint(data, position, end)
        elif form == 2:
            length, position = _varint(data, position, end)
        if form not in (0, 2, *_FIXED_BYTES) or tag < 8:
            raise ValueError(f"byte {start:,} does not start a field of a protobuf message")
        if position + length > end:
            raise ValueError(f"a field runs to byte {position + length:,}, past the end at {end:,}")
        yield _Field(tag >> 3, start, position, position := position + length)


def _varint(data: memoryview, start: int, end: int) -> tuple[int, int]:
    value = 0
    for position in range(start, min(start + 10, end)):
        value |= (data[position] & 127) << 7 * (position - start)
        if data[position] < 128:
            return value, position + 1
    raise ValueError(f"the number at byte {start:,} does not end")


def _encoded(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _encoded(value >> 7)
