"""From ONNX's messages to a program. Whatever cannot be compiled is gathered for one error."""

from __future__ import annotations

import functools
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, defs, helper

from tensorsched.compute.tensor import borrowed_constant
from tensorsched.errors import Error
from tensorsched.frontends.onnx import functions, limits
from tensorsched.frontends.onnx.files import Files
from tensorsched.frontends.onnx.operators import REFUSED, translation
from tensorsched.frontends.onnx.program import Node, Program
from tensorsched.frontends.onnx.values import SMALL, Data, Known, Unsupported, numpy_type

_TYPE_ATTRIBUTES = {"to", "dtype", "output_dtype", "output_datatype"}
_NODES_SHOWN = 5


@dataclass(frozen=True)
class _Place:
    """Where a node stands: under which opsets, and inside which nodes."""

    opsets: Mapping[str, int]
    names: ChainMap[str, None]
    prefix: str = ""
    depth: int = 0
    is_standard: bool = False


def opsets_of(imports: Iterable[Any]) -> dict[str, int]:
    return {_domain(each.domain): each.version for each in imports}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


class Reader:
    def __init__(self, files: Files, local: Iterable[FunctionProto] = ()) -> None:
        self._files, self._count = files, 0
        self._local = {(_domain(each.domain), each.name, each.overload): each for each in local}
        # For each thing that is not supported, where it is used.
        self.refusals: defaultdict[str, list[str]] = defaultdict(list)

    def program(self, graph: GraphProto, opsets: Mapping[str, int]) -> Program:
        return self._checked(self._graph(graph, _Place(opsets, ChainMap({"": None}))))

    def _checked(self, program: Program) -> Program:
        lines = [
            f"\n  {what}: {', '.join(users[:_NODES_SHOWN])}"
            + f" and {len(users) - _NODES_SHOWN} more" * (len(users) > _NODES_SHOWN)
            for what, users in self.refusals.items()
        ]
        if lines:
            raise Unsupported(
                f"the model uses what tensorsched cannot compile:{''.join(lines)}\nExport it "
                "without these, or cut them off with onnx.utils.extract_model"
            )
        return program

    def _graph(self, graph: GraphProto, place: _Place) -> Program:
        constants: dict[str, Data] = {}
        tensors = [(each.name, each) for each in graph.initializer]
        for name, each in [*tensors, *((x.values.name, x) for x in graph.sparse_initializer)]:
            try:
                constants[name] = _constant(self._array(each), name)
            except Unsupported as error:
                constants[name] = None
                self.refusals[str(error)].append(f"initializer {name!r}")
        inputs = [each.name for each in graph.input if each.name not in constants]
        return self._steps(graph.node, inputs, [x.name for x in graph.output], constants, place)

    def _steps(
        self,
        protos: Iterable[NodeProto],
        inputs: Sequence[str],
        outputs: Sequence[str],
        constants: dict[str, Data],
        place: _Place,
    ) -> Program:
        if place.depth > limits.NESTING:
            raise Error(
                f"subgraphs and functions are nested more than {limits.NESTING} deep, which is "
                f"the limit, at {place.prefix[:200]!r}. A function must not call itself."
            )
        place = replace(place, names=place.names.new_child(dict.fromkeys([*inputs, *constants])))
        nodes = []
        for proto in protos:
            self._count += 1
            if self._count > limits.NODES:
                raise Error(f"the model has more than {limits.NODES:,} nodes, which is the limit.")
            name = place.prefix + (proto.name or next(filter(None, proto.output), proto.op_type))
            _refuse_unknown(proto.input, place, f"the {proto.op_type} node {name!r}")
            try:
                if (proto.op_type, _domain(proto.domain)) == ("Constant", "") and proto.output:
                    constants[proto.output[0]] = _constant(self._literal(proto, place), name)
                else:
                    nodes.append(self._node(proto, name, place))
            except Unsupported as error:
                operator = ".".join(filter(None, [_domain(proto.domain), proto.op_type]))
                self.refusals[f"{operator} ({error})"].append(f"node {name!r}")
            place.names.update(dict.fromkeys(proto.output))
        _refuse_unknown(outputs, place, "the list of outputs")
        return Program(inputs, outputs, constants, nodes)

    def _node(self, proto: NodeProto, name: str, place: _Place) -> Node:
        inside = replace(place, prefix=f"{name}/", depth=place.depth + 1)
        function: Callable[..., Any]
        attributes: dict[str, Any] = {}
        if local := self._local.get((_domain(proto.domain), proto.op_type, proto.overload)):
            function = self._function(local, proto, local.attribute_proto, inside)
        else:
            schema, opset = _schema(proto, place.opsets)
            attributes = {each.name: self._attribute(each, inside) for each in proto.attribute}
            for code in filter(None, map(attributes.get, _TYPE_ATTRIBUTES)):
                numpy_type(code)
            _refuse_malformed(proto, name, schema)
            if found := translation(schema.name, schema.since_version, attributes):
                function = found.function
                attributes |= {"outputs": tuple(proto.output)} if found.takes_outputs else {}
            elif functions.is_defined(schema, opset):
                # Bytes, since a message would keep its whole model alive.
                function = functools.partial(_expanded, proto.SerializeToString(), self._files)
                function = functools.partial(function, replace(inside, names=ChainMap()))
                attributes = {k: v for k, v in attributes.items() if isinstance(v, Program)}
            else:
                raise Unsupported(REFUSED.get(schema.name, "no translation"))
        inputs, outputs = tuple(proto.input), tuple(proto.output)
        return Node(name, proto.op_type, function, inputs, outputs, attributes, place.is_standard)

    def _function(
        self, body: FunctionProto, call: NodeProto, defaults: Iterable[Any], place: _Place
    ) -> Program:
        opsets = {**place.opsets, **opsets_of(body.opset_import)}
        place = replace(place, opsets=opsets, names=place.names if place.is_standard else _NO_NAMES)
        nodes = functions.with_attributes(body.node, [*defaults, *call.attribute])
        return self._steps(nodes, tuple(body.input), tuple(body.output), {}, place)

    def _attribute(self, proto: AttributeProto, place: _Place) -> Any:
        if proto.type == AttributeProto.GRAPH:
            return self._graph(proto.g, place)
        if proto.type in (AttributeProto.TENSOR, AttributeProto.SPARSE_TENSOR):
            return self._array(proto.t if proto.HasField("t") else proto.sparse_tensor)
        if proto.type == AttributeProto.STRING:
            return proto.s.decode(errors="replace")
        if proto.type == AttributeProto.STRINGS:
            return [each.decode(errors="replace") for each in proto.strings]
        if proto.ref_attr_name or proto.type == AttributeProto.TYPE_PROTO:
            return None
        return helper.get_attribute_value(proto)

    def _array(self, proto: Any) -> Known:
        if not hasattr(proto, "indices"):
            return self._files.array(proto)
        raise Unsupported("sparse tensors are not supported")

    def _literal(self, proto: NodeProto, place: _Place) -> Known:
        if len(proto.attribute) != 1:
            raise Unsupported("it needs exactly one value")
        (attribute,) = proto.attribute
        kind = attribute.name.removeprefix("value_").removesuffix("s")
        if kind == "string":
            raise Unsupported("the type string is not supported")
        dtype = {"float": np.float32, "int": np.int64}.get(kind)
        return np.asarray(self._attribute(attribute, place), dtype)


_NO_NAMES = ChainMap[str, None]({"": None})


def _expanded(call: bytes, files: Files, place: _Place, *operands: Data, **bodies: Any) -> Any:
    """An operator as the standard defines it, which may depend on the operands' types."""
    proto, reader = NodeProto.FromString(call), Reader(files)
    schema, opset = _schema(proto, place.opsets)
    body = functions.definition(schema, opset, proto, operands)
    defaults = [each.default_value for each in schema.attributes.values()]
    place = replace(place, names=_NO_NAMES, is_standard=True)
    return reader._checked(reader._function(body, proto, defaults, place))(*operands)


def _constant(array: Known, name: str) -> Data:
    return array if array.size <= SMALL else borrowed_constant(array, name=name or "constant")


def _schema(proto: NodeProto, opsets: Mapping[str, int]) -> tuple[defs.OpSchema, int]:
    domain = _domain(proto.domain)
    return _schema_at(domain, proto.op_type, opsets.get(domain, 0)), opsets[domain]


@functools.lru_cache(4096)
def _schema_at(domain: str, operator: str, opset: int) -> defs.OpSchema:
    if not domain and opset > defs.onnx_opset_version():
        raise Unsupported(f"opset {opset} is newer than the installed onnx package: upgrade that")
    try:
        schema = defs.get_schema(operator, opset, domain)
    except (defs.SchemaError, TypeError):
        reason = "not an operator of the standard" if domain else f"not defined in opset {opset}"
        raise Unsupported(reason) from None
    if not domain and opset < limits.OLDEST_OPSET:
        later = defs.get_schema(operator, limits.OLDEST_OPSET)
        if later.since_version != schema.since_version:
            raise Unsupported(f"opset {opset} is too old: use onnx.version_converter")
    return schema


def _refuse_unknown(names: Iterable[str], place: _Place, reader: str) -> None:
    for name in names:
        if name not in place.names:
            raise Error(
                f"the model is not valid: {reader} reads {name!r}, which is no input, initializer "
                "or output of an earlier node. Run onnx.checker.check_model on it."
            )


def _refuse_malformed(proto: NodeProto, name: str, schema: defs.OpSchema) -> None:
    given, defined = {each.name: each.type for each in proto.attribute}, schema.attributes
    problems = [
        *(f"has no attribute {x!r}" for x in given if x not in defined),
        *(
            f"needs the attribute {x!r}"
            for x, a in defined.items()
            if a.required and x not in given
        ),
        *(
            f"takes another type for {x!r}"
            for x, a in defined.items()
            if x in given and given[x] != int(a.type)
        ),
    ]
    if not schema.min_input <= len(proto.input) <= schema.max_input:
        problems.append(f"does not take {len(proto.input)} inputs")
    if problems:
        raise Error(
            f"the model is not valid at the node {name!r}: {schema.name}, as defined in opset "
            f"{schema.since_version}, {problems[0]}. Run onnx.checker.check_model on it."
        )
