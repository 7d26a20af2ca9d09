"""From ONNX's messages to a program. Whatever cannot be compiled is gathered for one error."""

from __future__ import annotations

from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from tensorsched.errors import Error
from tensorsched.frontends.onnx import limits
from tensorsched.frontends.onnx.files import Files
from tensorsched.frontends.onnx.idioms import with_idioms
from tensorsched.frontends.onnx.messages import pb
from tensorsched.frontends.onnx.operators import REFUSED, Translation, random, translation
from tensorsched.frontends.onnx.precision import Handling, handling_of, rounded
from tensorsched.frontends.onnx.program import Node, NodeGraph
from tensorsched.frontends.onnx.sub_byte import SubByte, sub_byte_type
from tensorsched.frontends.onnx.values import SMALL, Data, Known, Unsupported, numpy_type
from tensorsched.language.tensor import borrowed_constant

_TYPE_ATTRIBUTES = "to", "dtype", "output_dtype", "output_datatype"
_PLAIN_ATTRIBUTES: dict[int, str] = {
    **{pb.AttributeProto.FLOAT: "f", pb.AttributeProto.FLOATS: "floats"},
    **{pb.AttributeProto.INT: "i", pb.AttributeProto.INTS: "ints"},
}
_NODES_SHOWN = 5


@dataclass(frozen=True)
class _Place:
    """Where a node stands. `varying` has each name that it may read, and whether the data in
    the model's inputs may bear on that value."""

    opsets: Mapping[str, int]
    varying: ChainMap[str, bool] = field(default_factory=ChainMap)
    prefix: str = ""
    depth: int = 0
    is_standard: bool = False


def _opsets(imports: Iterable[pb.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(each.domain): each.version for each in imports}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _operator(proto: pb.NodeProto) -> str:
    return ".".join(filter(None, [_domain(proto.domain), proto.op_type]))


class Reader:
    def __init__(self, files: Files, local: Iterable[pb.FunctionProto] = ()) -> None:
        self._files, self._count, self.needs_key = files, 0, False
        self._local = {(_domain(each.domain), each.name, each.overload): each for each in local}
        # For each thing that is not supported, where it is used.
        self.refusals: defaultdict[str, list[str]] = defaultdict(list)

    def program(self, model: pb.ModelProto) -> NodeGraph:
        program = self._graph(model.graph, _Place(_opsets(model.opset_import)))
        lines = [
            f"\n  {what}: {', '.join(users[:_NODES_SHOWN])}"
            + f" and {len(users) - _NODES_SHOWN} more" * (len(users) > _NODES_SHOWN)
            for what, users in self.refusals.items()
        ]
        if lines:
            raise Unsupported(
                f"the model uses what tensorsched cannot compile:{''.join(lines)}\nExport it "
                "without these, or cut them off with onnx.utils.extract_model."
            )
        return program

    def _graph(self, graph: pb.GraphProto, place: _Place) -> NodeGraph:
        constants: dict[str, Data] = {}
        tensors: list[tuple[str, Any]] = [(each.name, each) for each in graph.initializer]
        for name, each in tensors + [(x.values.name, x) for x in graph.sparse_initializer]:
            try:
                constants[name] = _constant(self._files.array(each), name)
            except Unsupported as error:
                constants[name] = None
                self.refusals[str(error)].append(f"initializer {name!r}")
        inputs = {each.name: True for each in graph.input if each.name not in constants}
        return self._steps(graph.node, inputs, [x.name for x in graph.output], constants, place)

    def _steps(
        self,
        protos: Iterable[pb.NodeProto],
        inputs: Mapping[str, bool],
        outputs: Sequence[str],
        constants: dict[str, Data],
        place: _Place,
    ) -> NodeGraph:
        if place.depth > limits.NESTING:
            raise Error(
                f"subgraphs and functions are nested more than {limits.NESTING} deep, which is "
                f"the limit, at {place.prefix[:200]!r}. A function must not call itself."
            )
        varying = place.varying.new_child({"": False, **inputs} | dict.fromkeys(constants, False))
        place, nodes = replace(place, varying=varying), []
        for proto in protos:
            self._count += 1
            if self._count > limits.NODES:
                raise Error(f"the model has more than {limits.NODES:,} nodes, which is the limit.")
            operator = _operator(proto)
            name = place.prefix + (proto.name or next(filter(None, proto.output), operator))
            _refuse_unknown(proto.input, varying, f"the {operator} node {name!r}")
            varies = any(map(varying.get, proto.input)) and operator not in ("Shape", "Size")
            try:
                if operator == "Constant" and proto.output:
                    constants[proto.output[0]] = _constant(self._literal(proto, place), name)
                elif operator in REFUSED:
                    raise Unsupported(REFUSED[operator])
                else:
                    nodes.append(self._node(proto, name, place))
                    varies |= nodes[-1].has_body or operator in random.OPERATORS
                    is_seeded = any(each.name == "seed" for each in proto.attribute)
                    self.needs_key |= operator in random.OPERATORS and not is_seeded
            except Unsupported as error:
                self.refusals[f"{operator} ({error})"].append(f"node {name!r}")
            varying.update(dict.fromkeys(filter(None, proto.output), varies))
        _refuse_unknown(outputs, varying, "the list of outputs")
        return NodeGraph(tuple(inputs), outputs, constants, with_idioms(nodes, constants))

    def _node(self, proto: pb.NodeProto, name: str, place: _Place) -> Node:
        inside = replace(place, prefix=f"{name}/", depth=place.depth + 1)
        inputs, outputs = tuple(proto.input), tuple(proto.output)
        varying = {each: place.varying[each] for each in inputs}
        constant = frozenset(each for each in inputs if not varying[each])
        node = partial(Node, name, _operator(proto), inputs, outputs, place.is_standard, constant)
        handling = handling_of(_operator(proto), place.is_standard)
        if local := self._local.get((_domain(proto.domain), proto.op_type, proto.overload)):
            return node(
                Handling.CALL, self._function(local, proto, local.attribute_proto, inside), {}
            )
        found = _translation(proto, place.opsets)
        attributes = {each.name: self._attribute(each, inside) for each in proto.attribute}
        for code in filter(None, map(attributes.get, _TYPE_ATTRIBUTES)):
            if not (sub_byte_type(code) and proto.op_type in ("Cast", "QuantizeLinear")):
                numpy_type(code)
        if found and not found.is_partial:
            return node(handling, found.function, found.arguments(inputs, outputs, attributes))
        if any(isinstance(each, NodeGraph) for each in attributes.values()):
            raise Unsupported("no translation")
        # Bytes, since a message would keep its whole model alive.
        expanded = partial(_expanded, proto.SerializeToString(), self._files, place.opsets, varying)
        if found:
            function = partial(_either, found.function, expanded)
            return node(handling, function, found.arguments(inputs, outputs, attributes))
        return node(Handling.CALL, expanded, {})

    def _function(
        self, body: pb.FunctionProto, call: pb.NodeProto, defaults: Iterable[Any], place: _Place
    ) -> NodeGraph:
        given = dict(zip(body.input, call.input, strict=False))
        inputs = {name: place.varying.get(given.get(name, ""), False) for name in body.input}
        opsets = {**place.opsets, **_opsets(body.opset_import)}
        nodes = [pb.NodeProto.FromString(node.SerializeToString()) for node in body.node]
        _fill(nodes, {each.name: each for each in (*defaults, *call.attribute) if each.type})
        place = replace(place, opsets=opsets, varying=ChainMap())
        outputs = [
            name if used else "" for name, used in zip(body.output, call.output, strict=False)
        ]
        return self._steps(nodes, inputs, outputs, {}, place)

    def _attribute(self, proto: pb.AttributeProto, place: _Place) -> Any:
        if proto.type in _PLAIN_ATTRIBUTES:
            value = getattr(proto, _PLAIN_ATTRIBUTES[proto.type])
            return value if isinstance(value, int | float) else tuple(value)
        if proto.type == proto.GRAPH:
            return self._graph(proto.g, place)
        if proto.type in (proto.TENSOR, proto.SPARSE_TENSOR):
            return self._files.array(proto.t if proto.HasField("t") else proto.sparse_tensor)
        if proto.type == proto.STRINGS:
            return tuple(each.decode(errors="replace") for each in proto.strings)
        if proto.type not in (proto.STRING, proto.TYPE_PROTO):
            raise Unsupported(f"the type of the attribute {proto.name!r} is not supported")
        return proto.s.decode(errors="replace")

    def _literal(self, proto: pb.NodeProto, place: _Place) -> Known | SubByte:
        kinds = {
            "value": None,
            "sparse_value": None,
            "value_float": "float32",
            "value_int": "int64",
        }
        names = [each.name.removesuffix("s") for each in proto.attribute]
        if len(names) != 1 or names[0] not in kinds:
            raise Unsupported("it must hold one tensor of numbers")
        value = self._attribute(proto.attribute[0], place)
        return value if isinstance(value, SubByte) else np.asarray(value, kinds[names[0]])


def _translation(proto: pb.NodeProto, opsets: Mapping[str, int]) -> Translation | None:
    """None for an operator that is expanded from its definition in the standard."""
    name, domain = _operator(proto), _domain(proto.domain)
    opset = opsets.get(domain, 0)
    is_usual = not domain and limits.OLDEST_OPSET <= opset <= limits.NEWEST_OPSET
    if is_usual and (found := translation(name, opset)):
        return found
    if domain == "com.microsoft":  # All of its operators have one version.
        if found := translation(name, 1):
            return found
        raise Unsupported("no translation")
    from tensorsched.frontends.onnx import standard

    schema = standard.schema_of(domain, proto.op_type, opset)
    if (found := translation(name, schema.since_version)) or standard.is_function(schema):
        return found
    raise Unsupported("no translation")


def _expanded(
    call: bytes, files: Files, opsets: Mapping[str, int], varying: dict[str, bool], *operands: Data
) -> Any:
    from tensorsched.frontends.onnx import standard

    proto, reader = pb.NodeProto.FromString(call), Reader(files)
    domain = _domain(proto.domain)
    schema = standard.schema_of(domain, proto.op_type, opsets[domain])
    body = standard.definition(schema, opsets[domain], proto, [*map(rounded, operands)])
    defaults = [each.default_value for each in schema.attributes.values()]
    place = _Place(opsets, ChainMap(varying), is_standard=True)
    program = reader._function(body, proto, defaults, place)
    if reader.refusals:
        raise Unsupported(f"its definition uses {', '.join(reader.refusals)}")
    return program(*operands)


def _either(
    own: Callable[..., Any], expanded: Callable[..., Any], /, *x: Data, **named: Any
) -> Any:
    result = own(*x, **named)
    return expanded(*x) if result is NotImplemented else result


def _fill(nodes: Iterable[pb.NodeProto], values: Mapping[str, pb.AttributeProto]) -> None:
    """Puts a call's attributes in the place of a function's references to them."""
    for node in nodes:
        for n, attribute in reversed(list(enumerate(node.attribute))):
            name, reference = attribute.name, attribute.ref_attr_name
            if not reference:
                _fill(attribute.g.node, values)
            elif reference in values:
                attribute.CopyFrom(values[reference])
                attribute.name = name
            else:
                del node.attribute[n]


def _constant(array: Known | SubByte, name: str) -> Data:
    if isinstance(array, SubByte) or array.size <= SMALL:
        return array
    return borrowed_constant(array, name=name or "constant")


def _refuse_unknown(names: Iterable[str], defined: Mapping[str, bool], reader: str) -> None:
    for name in names:
        if name not in defined:
            raise Error(
                f"the model is not valid: {reader} reads {name!r}, which is no input, initializer "
                "or output of an earlier node. Run onnx.checker.check_model on it."
            )
