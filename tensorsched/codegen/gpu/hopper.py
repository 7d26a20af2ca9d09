"""Hopper's instructions, as inline PTX, since LLVM has no intrinsic for `wgmma` itself."""

import re
from collections.abc import Sequence

from tensorsched.codegen.gpu.memory import ThreadMemory
from tensorsched.codegen.text import Val
from tensorsched.ir import index
from tensorsched.ir.expr import Buffer, Const, Op, Read, is_op
from tensorsched.ir.stmt import Shared
from tensorsched.lowering.gpu.shared_memory import SWIZZLE_ROWS, position_of, row_of

_REGISTER_CLASSES = {"i32": "r", "i64": "l", "ptr": "l", "float": "f"}
_TYPES = {"wgmma.float16": "f16", "wgmma.bfloat16": "bf16"}
# A descriptor counts in units of 16 bytes. These are its fields' places, and its swizzles' codes.
_UNIT_BITS, _ADDRESS_MASK = 4, 0x3FFF
_LEADING_OFFSET, _STRIDE_OFFSET, _SWIZZLE = 16, 32, 62
_SWIZZLES = {128: 1, 64: 2, 32: 3}


def struct_of(element: str, count: int) -> str:
    return "{" + ", ".join([element] * count) + "}"


def inline_ptx(
    memory: ThreadMemory,
    text: str,
    operands: Sequence[Val] = (),
    updated: int = 0,
    buffer: Buffer | None = None,
) -> Val:
    """`text` names its operands `$0`, `$1` and so on. It updates the first few, and gives those."""
    classes = [_REGISTER_CLASSES[each.element] for each in operands]
    outputs = [f"={each}" for each in classes[:updated]]
    # LLVM numbers the outputs, then the inputs that are tied to them, and then the others.
    for n in reversed(range(updated, len(operands)) if updated else ()):
        text = re.sub(rf"\${n}\b", f"${n + updated}", text)
    constraints = ",".join([*outputs, *map(str, range(updated)), *classes[updated:], "~{memory}"])
    result = struct_of(operands[0].element, updated) if updated else "void"
    listed = ", ".join(map(str, operands))
    call = f'call {result} asm sideeffect "{text}", "{constraints}"({listed}) convergent'
    memory.hook_sync(re.findall(r"[a-z]\w+[.\w]*", text)[0], buffer)
    if updated:
        return memory.code.let(call, result)
    memory.code.do(call)
    return Val("", "void")


def shared_address(memory: ThreadMemory, place: Read) -> Val:
    return memory.code.convert("ptrtoint", memory.address(place), "i32")


def descriptor(memory: ThreadMemory, node: Op) -> Val:
    """The matrix starts a repeat of the swizzle, or lies further along that repeat's first row.

    Its leading offset is the distance between panels, and its stride that between repeats.
    """
    code, (is_transposed, start) = memory.code, node.args
    assert isinstance(start, Read) and isinstance(start.buffer, Shared)
    buffer = start.buffer
    terms, shift = index.terms_of(position_of(start))
    size, pointer = buffer.dtype.bytes, memory.pointers[buffer]
    base = code.binary("lshr", code.convert("ptrtoint", pointer, "i32"), _UNIT_BITS)
    low = code.binary("and", base, _ADDRESS_MASK)
    if terms:
        units = index.floordiv(index.mul(index.weighted_sum(terms.items()), size), 1 << _UNIT_BITS)
        low = code.binary("add", low, memory.values(units))
    assert isinstance(is_transposed, Const)
    between_panels = row_of(start)[1] * buffer.swizzle_bytes if is_transposed.value else 0
    fields = (shift * size >> _UNIT_BITS) + (between_panels >> _UNIT_BITS << _LEADING_OFFSET)
    high = SWIZZLE_ROWS * buffer.swizzle_bytes >> _UNIT_BITS << _STRIDE_OFFSET
    high |= _SWIZZLES[buffer.swizzle_bytes] << _SWIZZLE
    return code.binary("or", code.convert("zext", code.binary("add", low, fields), "i64"), high)


def on_registers(memory: ThreadMemory, node: Op, args: Sequence[Val]) -> Val:
    """A `wgmma`, or one of the two operators that only hold registers in their place."""
    if node.name not in _TYPES:
        return inline_ptx(memory, f"// {node.name}", args, updated=len(args))
    described = [each for each in node.args if is_op(each, "descriptor")]
    count = len(args) - (2 if len(described) == 2 else 5)
    names = [f"${n}" for n in range(len(args))]
    left = names[count] if len(described) == 2 else _listed(names[count:-1])
    flags = "".join(f", {int(x.args[0].value)}" for x in described)  # type: ignore[attr-defined]
    kind = _TYPES[node.name]
    # The three ones say to add to the totals, and to negate neither operand.
    text = (
        f"wgmma.mma_async.sync.aligned.m64n{2 * count}k16.f32.{kind}.{kind} "
        f"{_listed(names[:count])}, {left}, {names[-1]}, 1, 1, 1{flags};"
    )
    return inline_ptx(memory, text, args, updated=count)


def _listed(names: Sequence[str]) -> str:
    return "{" + ", ".join(names) + "}"
