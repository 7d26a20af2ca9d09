"""A model as a jitted function, which finds out as it is traced which inputs decide shapes."""

from __future__ import annotations

import itertools
import math
import os
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tensorsched import pickling
from tensorsched.errors import Error
from tensorsched.frontends.captures import Digests
from tensorsched.frontends.generalization import Names, Place, Shapes, without_extents
from tensorsched.frontends.jit import Jitted, Signature
from tensorsched.frontends.numpy.variables import fresh, variable
from tensorsched.frontends.onnx import limits, sub_byte
from tensorsched.frontends.onnx.files import Files
from tensorsched.frontends.onnx.messages import pb
from tensorsched.frontends.onnx.operators.random import call_key
from tensorsched.frontends.onnx.ports import Port, converted, port_of, refuse_misfits
from tensorsched.frontends.onnx.program import NodeGraph
from tensorsched.frontends.onnx.reader import Reader
from tensorsched.frontends.onnx.values import SMALL, Data, Unsupported, ValueNeeded, counts_read
from tensorsched.frontends.specialization import Specialization
from tensorsched.frontends.trees import form_of
from tensorsched.graph.compiled import Options
from tensorsched.ir.expr import SizeVar
from tensorsched.ir.extents import most
from tensorsched.language import Tensor
from tensorsched.language.arguments import on_the_host

_KEY = Port("random_key", "uint64", ())


@dataclass(frozen=True)
class _Fixed:
    """The value of an input that is part of the program."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    data: bytes

    @staticmethod
    def of(value: object) -> object:
        arrays: list[Any] = []
        if isinstance(value, Tensor) or form_of(value, arrays)[0] not in (np.ndarray, np.generic):
            return value
        (array,) = arrays
        if math.prod(array.shape) > limits.SPECIALISED_ELEMENTS:
            return value
        array = np.asarray(on_the_host(array))
        return _Fixed(array.dtype, array.shape, array.tobytes())

    @property
    def array(self) -> Data:
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)


class _ModelFunction:
    """What is traced. It is no method of the model, which would then hold itself, and keep its
    weights and files until the garbage collector ran."""

    def __init__(self, ports: dict[str, Port], program: NodeGraph, target: str) -> None:
        self._ports, self._program, self._target = ports, program, target
        self.counts: set[str] = set()  # the small inputs that give loops their numbers of trips

    def bound(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """By name: the inputs in order, and then any initializers that the call overrides."""
        names = list(self._program.inputs)
        if len(args) > len(names):
            raise TypeError(f"the model takes the inputs {names}, got {len(args)} arguments")
        given = dict(zip(names, args, strict=False))
        for name in kwargs:
            if name in given or name not in self._ports:
                problem = "is given twice" if name in given else f"is not among {names}"
                raise TypeError(f"input {name!r} {problem}")
        given |= kwargs
        if missing := [x for x in names if x not in given and not self._ports[x].is_optional]:
            raise TypeError(f"the model also needs the inputs {missing}")
        ordered = dict.fromkeys(names) | given
        return {name: converted(value, self._ports[name]) for name, value in ordered.items()}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        given = self.bound(args, kwargs)
        values = {name: x.array if type(x) is _Fixed else x for name, x in given.items()}
        refuse_misfits(self._ports, values)
        operands = {name: _operand(x) for name, x in values.items()}
        for name in values:
            if kind := sub_byte.TYPES.get(self._ports[name].dtype or ""):
                operands[name] = sub_byte.SubByte(operands[name], kind)
        if self._ports.get(_KEY.name) is _KEY and _KEY.name not in operands:
            raise Error(
                f"the model draws random numbers. In a jitted function, give it {_KEY.name}=."
            )
        keyed, counted = call_key.set(operands.get(_KEY.name)), counts_read.set(self.counts)
        try:
            results = self._program.run(operands, self._target)
        finally:
            call_key.reset(keyed)
            counts_read.reset(counted)
        return _result(results[0]) if len(results) == 1 else tuple(map(_result, results))


class Model(Jitted):
    """An ONNX model. `inputs` are those that a call must give, in order."""

    def __init__(
        self, source: str | os.PathLike[str] | pb.ModelProto | Files, options: Options
    ) -> None:
        is_path = isinstance(source, str | os.PathLike)
        if isinstance(source, str | os.PathLike):
            self._files = Files(Path(source).absolute())
        elif isinstance(source, Files):
            self._files = source
        elif type(source).__name__ == "ModelProto":
            self._files = Files.of(source)
        else:
            raise TypeError(f"from_onnx takes a path or a ModelProto, got {type(source).__name__}")
        proto: Any = self._files.model() if self._files.has_model else source
        if not proto.graph.output or not proto.opset_import:
            raise Error(
                f"{source if is_path else 'the ModelProto'} is empty or truncated, or is "
                "not an ONNX model: it lacks a graph with outputs, or the list of its opsets."
            )
        reader = Reader(self._files, proto.functions)
        self._ports = {port.name: port for port in _ports(proto.graph.input, "input", reader)}
        self.outputs = tuple(_ports(proto.graph.output, "output", reader))
        try:
            self._program = reader.program(proto)
        except TypeError as error:  # Protobuf gives such a name as bytes.
            raise Error("the model is damaged, or has a name that is not UTF-8 text.") from error
        self._files.close_unused()
        self._ports |= {_KEY.name: _KEY} if reader.needs_key else {}
        self.inputs = tuple(self._ports[name] for name in self._program.inputs)
        self._fixed = frozenset[str]()
        self._has_sub_byte_outputs = any(port.dtype in sub_byte.TYPES for port in self.outputs)
        self._model = _ModelFunction(self._ports, self._program, options.target)
        super().__init__(self._model, (), options)
        self._names = list(self._program.inputs)
        self.__name__ = self.__qualname__ = proto.graph.name or "model"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        found = super().__call__(*args, **kwargs)
        if not self._has_sub_byte_outputs:
            return found
        if len(self.outputs) == 1:
            return sub_byte.as_declared(found, self.outputs[0].dtype)
        return tuple(map(sub_byte.as_declared, found, (port.dtype for port in self.outputs)))

    def __repr__(self) -> str:
        inputs, outputs = ([x.name for x in ports] for ports in (self.inputs, self.outputs))
        return f"<ONNX model from {inputs} to {outputs}>"

    def __reduce__(self) -> pickling.Recipe:
        """The weights travel too, since the file may change or go before the pickle arrives."""
        return pickling.recipe(_restored, self._files.contents(), self._options)

    def __deepcopy__(self, memo: object = None) -> Model:
        """A model's weights never change, so it is its own copy."""
        return self

    __copy__ = __deepcopy__

    def _signature(
        self, args: Sequence[Any], kwargs: dict[str, Any], arrays: list[Any], is_exact: bool = False
    ) -> Signature:
        if self._ports.get(_KEY.name) is _KEY and _KEY.name not in kwargs:
            kwargs = kwargs | {_KEY.name: secrets.randbits(64)}
        given = self._model.bound(args, kwargs)
        while True:
            counts = frozenset(self._model.counts if is_exact else ())
            fixed, found = self._fixed | counts, type(arrays)()
            values = {n: _Fixed.of(x) if n in fixed else x for n, x in given.items()}
            held = {n: x for n, x in values.items() if type(x) is _Fixed}
            forms = [(None, x, None) if n in held else form_of(x, found) for n, x in values.items()]
            *_, device = super()._signature((), {}, [])
            signature = tuple(forms), tuple(given)[len(self._names) :], device
            try:
                (self._exact_entry if is_exact else self._entry)(signature)
            except ValueNeeded as needed:
                names = {array.name for array in needed.inputs}
                is_small = all(most(x.size) <= limits.SPECIALISED_ELEMENTS for x in needed.inputs)
                if not is_small or names <= fixed or not names <= given.keys():
                    raise Unsupported(
                        f"{needed}. Only an input of at most "
                        f"{limits.SPECIALISED_ELEMENTS} elements is specialised on."
                    ) from None
                self._fixed |= names
                continue
            if not is_exact or counts == self._model.counts:
                arrays += found
                return signature

    def _axis_names(self, signature: Signature) -> Names:
        """Only what the model leaves open may vary, under the model's own names."""
        found: dict[Place, str | None] = {}
        shapes: Shapes = []
        for name, form in zip((*self._names, *signature[1]), signature[0], strict=True):
            first, declared = len(shapes), self._ports[name].shape or ()
            without_extents([form], shapes)
            for n, (axis, size) in itertools.product(
                range(first, len(shapes)), enumerate(declared)
            ):
                found[n, axis] = None if isinstance(size, int) else size or ""
        return found

    def _glance(self, signature: Signature) -> Digests:
        """A model takes nothing from outside its file."""
        return {}

    def _new_entry(
        self, signature: Signature, example: Mapping[SizeVar, int] | None = None
    ) -> Specialization:
        entry = super()._new_entry(signature, example)
        if len(self.outputs) == len(entry.compiled._graph.outputs):  # Sequences have several.
            entry.compiled._output_names = [port.name for port in self.outputs]
        return entry


def _restored(contents: dict[str, bytes], options: Options) -> Model:
    return Model(Files(None, contents), options)


def _ports(infos: Iterable[pb.ValueInfoProto], role: str, reader: Reader) -> Iterable[Port]:
    for info in infos:
        try:
            yield port_of(info)
        except Unsupported as error:
            reader.refusals[str(error)].append(f"{role} {info.name!r}")


def _operand(value: Data) -> Data:
    """Inside a jitted function, a model may be given NumPy's own arrays too."""
    if value is None or isinstance(value, Tensor):
        return value
    if isinstance(value, list):
        return [*map(_operand, value)]
    return np.asarray(value) if value.size <= SMALL else variable(value)


def _result(value: Data) -> Data:
    if isinstance(value, list):
        return [*map(_result, value)]
    return None if value is None else fresh(variable(sub_byte.held(value))).as_array()
