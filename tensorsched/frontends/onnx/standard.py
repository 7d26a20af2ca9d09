"""What the installed onnx package knows of operators. Importing this takes most of a second."""

from collections.abc import Sequence
from typing import Any

from onnx import FunctionProto, NodeProto, TensorProto, TypeProto, defs, helper

from tensorsched.frontends.onnx.limits import OLDEST_OPSET
from tensorsched.frontends.onnx.sub_byte import SubByte
from tensorsched.frontends.onnx.values import Data, Unsupported, dtype_of
from tensorsched.language.sizes import is_number


def schema_of(domain: str, operator: str, opset: int) -> Any:
    if not domain and opset > defs.onnx_opset_version():
        raise Unsupported(f"opset {opset} is newer than the installed onnx package: upgrade that")
    try:
        schema = defs.get_schema(operator, opset, domain)
    except (defs.SchemaError, TypeError):
        reason = "not an operator of the standard" if domain else f"not defined in opset {opset}"
        raise Unsupported(reason) from None
    is_old = not domain and opset < OLDEST_OPSET
    if is_old and defs.get_schema(operator, OLDEST_OPSET).since_version != schema.since_version:
        raise Unsupported(f"opset {opset} is too old: use onnx.version_converter")
    return schema


def is_function(schema: Any) -> bool:
    """Whether the standard defines the operator by others."""
    return bool(schema.has_function or schema.has_context_dependent_function)


def definition(schema: Any, opset: int, call: NodeProto, operands: Sequence[Data]) -> FunctionProto:
    """It may depend on the node's attributes and on its operands' types."""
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
    if isinstance(operand, SubByte):
        code, operand = TensorProto.DataType.Value(operand.type.name.upper()), operand.held
    else:
        code = helper.np_dtype_to_tensor_dtype(dtype_of(operand))
    return helper.make_tensor_type_proto(code, [n if is_number(n) else None for n in operand.shape])
