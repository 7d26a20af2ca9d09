"""Holds 16-bit floats as float32 between nodes, as ONNX Runtime does on a processor.

Models that were converted to float16 rely on this. In a layer norm that is written out as nodes,
the square of 300 is too large for float16, though the input and the result are not. So a node
that calculates gets float32 operands, and its result goes on unrounded. A value is rounded where
the model asks for that with a Cast, where it leaves the model, and for the operators in `_EXACT`.

Weights are never widened, since a widened constant would be stored in place of the narrow one.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from tensorsched.frontends.onnx.values import Data, cast, dtype_of, is_float, widened
from tensorsched.language import Tensor

# Whether the model is traced for a GPU, whose tensor cores need 16-bit operands.
for_gpu: ContextVar[bool] = ContextVar("for_gpu", default=False)


@dataclass(frozen=True)
class Unrounded:
    """A value of a 16-bit type in float32, and the same after rounding."""

    wide: Data
    narrow: Data


def rounded(x: Data) -> Data:
    return x.narrow if isinstance(x, Unrounded) else x


class Handling(Enum):
    """What an operator is given for its 16-bit operands."""

    ARITHMETIC = auto()  # All of them in float32.
    PROMOTING = auto()  # The same, except for weights, which it converts as it reads them.
    PRODUCT = auto()  # As PROMOTING, unless an instruction may multiply the narrow type itself.
    MOVING = auto()  # float32 only if that takes no conversion of a tensor.
    EXACT = auto()  # All of them rounded.
    CAST = auto()
    STANDARD_CAST = auto()  # A cast that the standard's definition of an operator has.
    CALL = auto()  # Each as it is, since the nodes of the function decide.


# These read a value's type or its bits, hold values in lists or subgraphs, or are accurate in
# 16 bits and would be slower in 32.
_EXACT = """
    Shape Size EyeLike BitCast Range MelWeightMatrix QuantizeLinear DequantizeLinear QLinearMatMul
    If Loop Scan Optional OptionalGetElement OptionalHasElement SequenceConstruct SequenceInsert
    SequenceMap SplitToSequence Attention ai.onnx.preview.FlexAttention
    .QuantizeLinear .DequantizeLinear .MultiHeadAttention .GroupQueryAttention
"""
_MOVING = """
    Identity Dropout Reshape Flatten Squeeze Unsqueeze Transpose Expand Tile Slice Split Concat Pad
    Trilu DepthToSpace SpaceToDepth ReverseSequence Gather GatherElements GatherND Compress OneHot
    Scatter ScatterElements ScatterND TensorScatter
"""
_PROMOTING = """
    Add Sub Mul Div Sum Max Min PRelu Where
    .MatMulNBits .MatMulBnb4 .GatherBlockQuantized .EmbedLayerNormalization .RotaryEmbedding
"""
_PRODUCTS = """
    MatMul Gemm Einsum Conv ConvTranspose DeformConv RNN GRU LSTM
    .Attention .FusedMatMul .TransposeMatMul .FusedGemm .FusedConv .GemmFastGelu .NhwcConv
"""
# A leading dot stands for ONNX Runtime's own domain.
_HANDLINGS = {
    f"com.microsoft{name}" if name[0] == "." else name: handling
    for handling, names in {
        Handling.EXACT: _EXACT,
        Handling.MOVING: _MOVING,
        Handling.PROMOTING: _PROMOTING,
        Handling.PRODUCT: _PRODUCTS,
        Handling.CAST: "Cast CastLike",
    }.items()
    for name in names.split()
}
# The other operands of these have types of their own, which do not bear on the result's.
_TYPED_BY_FIRST = {"Pow", "Resize", "Upsample", "Dropout"}
# The other results of these have types of their own.
_ONLY_FIRST_RESULT = {"LayerNormalization"}


def handling_of(operator: str, is_standard: bool) -> Handling:
    found = _HANDLINGS.get(operator, Handling.ARITHMETIC)
    return Handling.STANDARD_CAST if is_standard and found is Handling.CAST else found


def applied(
    call: Callable[[Sequence[Data]], list[Data]],
    operands: Sequence[Data],
    operator: str,
    handling: Handling,
    is_constant: Sequence[bool],
) -> list[Data]:
    """The results of `call`, which runs one node on a list of operands."""
    if handling is Handling.CALL:
        return call(operands)
    narrow = [*map(rounded, operands)]
    if handling in (Handling.CAST, Handling.STANDARD_CAST):
        return [_after_cast(operands[0], call(narrow)[0], handling)]
    dtype = _narrow_type(narrow[:1] if operator in _TYPED_BY_FIRST else narrow)
    if dtype is None or not _calculates_wide(handling, dtype, operands, is_constant):
        return call(narrow)
    promotes = handling in (Handling.PROMOTING, Handling.PRODUCT)
    pairs = zip(operands, is_constant, strict=True)
    results = call([x if promotes and known and _is_stored(x) else _wide(x) for x, known in pairs])
    count = 1 if operator in _ONLY_FIRST_RESULT else len(results)
    held = [Unrounded(y, cast(y, dtype)) if _is_float32(y) else y for y in results[:count]]
    return held + results[count:]


def _is_array(x: Data) -> bool:
    return isinstance(x, Tensor | np.ndarray)


def _is_float32(x: Data) -> bool:
    return _is_array(x) and dtype_of(x) == np.float32


def _is_stored(x: Data) -> bool:
    """Whether it is a tensor that exists only in 16 bits."""
    return isinstance(x, Tensor) and is_float(x) and dtype_of(x).itemsize == 2


def _wide(x: Data) -> Data:
    return x.wide if isinstance(x, Unrounded) else widened(x) if _is_array(x) else x


def _narrow_type(operands: Sequence[Data]) -> np.dtype[np.generic] | None:
    """The type of all the floats among them, if that is one type of 16 bits."""
    types = {dtype_of(x) for x in operands if _is_array(x) and is_float(x)}
    return types.pop() if [each.itemsize for each in types] == [2] else None


def _calculates_wide(
    handling: Handling,
    dtype: np.dtype[np.generic],
    operands: Sequence[Data],
    is_constant: Sequence[bool],
) -> bool:
    has_stored = any(map(_is_stored, operands))
    if handling is Handling.EXACT or (has_stored and all(is_constant)):
        return False
    if handling is Handling.MOVING:
        return not has_stored and any(isinstance(x, Unrounded) for x in operands)
    return handling is not Handling.PRODUCT or (dtype == np.float16 and not for_gpu.get())


def _after_cast(source: Data, result: Data, handling: Handling) -> Data:
    """`result` is the cast of the rounded source. A cast to a wide float skips that rounding."""
    wide = source.wide if isinstance(source, Unrounded) else source
    if not _is_array(result) or not is_float(result) or not _is_float32(wide):
        return result
    if dtype_of(result).itemsize > 2:
        return result if wide is source else cast(wide, dtype_of(result))
    # The definitions cast their constants, such as an epsilon, to the type of the operand.
    return Unrounded(wide, result) if handling is Handling.STANDARD_CAST else result
