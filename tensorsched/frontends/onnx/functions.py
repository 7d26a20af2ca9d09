"""Function bodies: the standard's definitions of operators, and a model's own."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from onnx import AttributeProto, FunctionProto, NodeProto, TypeProto, helper

from tensorsched.frontends.onnx.operators import REFUSED
from tensorsched.frontends.onnx.values import Data, Unsupported, type_code


def is_defined(schema: Any, opset: int) -> bool:
    """Whether the standard defines the operator by others that we may have."""
    has_body = schema.has_function or schema.has_context_dependent_function
    return bool(has_body) and schema.name not in REFUSED


def definition(schema: Any, opset: int, call: NodeProto, operands: Sequence[Data]) -> FunctionProto:
    typed = schema.context_dependent_function_opset_versions
    versions = [*typed, *schema.function_opset_versions]
    version = max((each for each in versions if each <= opset), default=min(versions))
    if version in typed:
        types = [_type(each).SerializeToString() for each in operands]
        expand = schema.get_context_dependent_function_with_opset_version
        body = expand(version, call.SerializeToString(), types)
    else:
        body = schema.get_function_with_opset_version(version)
    if not body:
        raise Unsupported("the standard gives no definition for these attributes and types")
    return FunctionProto.FromString(body)


def _type(operand: Data) -> TypeProto:
    if operand is None:
        return TypeProto()
    return helper.make_tensor_type_proto(type_code(operand), operand.shape)


def with_attributes(nodes: Iterable[NodeProto], given: Iterable[AttributeProto]) -> list[NodeProto]:
    """Copies, with each reference to a function's attribute filled in from the last given."""
    values = {each.name: each for each in given if each.type}
    copies = [NodeProto.FromString(node.SerializeToString()) for node in nodes]
    _fill(copies, values)
    return copies


def _fill(nodes: Iterable[NodeProto], values: Mapping[str, AttributeProto]) -> None:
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
