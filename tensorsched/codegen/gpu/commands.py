"""Emits the commands that start, order and wait for asynchronous work."""

from collections.abc import Sequence

from tensorsched.codegen.gpu.hopper import inline_ptx, shared_address
from tensorsched.codegen.gpu.memory import ThreadMemory
from tensorsched.codegen.module import TensorMap
from tensorsched.codegen.text import Val
from tensorsched.ir.expr import Buffer, Expr, Read
from tensorsched.ir.stmt import BulkView, Command, Shared

# How a kernel takes a tensor map: by value, and with no copy, so that its address can be taken.
MAP_ATTRIBUTES = 'byval([128 x i8]) align 64 "nvvm.grid_constant"'

_PTX = {
    "fence": "fence.proxy.async.shared::cta;",
    "wgmma.fence": "wgmma.fence.sync.aligned;",
    "wgmma.commit": "wgmma.commit_group.sync.aligned;",
    "mbarrier.init": "mbarrier.init.shared::cta.b64 [$0], 1;",
    "mbarrier.inval": "mbarrier.inval.shared::cta.b64 [$0];",
    "mbarrier.expect": "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;",
    # The wait may give up after a while, so it is repeated. The braces scope the label.
    "mbarrier.wait": "{ .reg .pred P; W: mbarrier.try_wait.parity.shared::cta.b64 P, [$0], $1; "
    "@!P bra W; }",
}


class Commands:
    """`maps` collects the tensor maps that the kernel's bulk copies need."""

    def __init__(self, memory: ThreadMemory, tensors: Sequence[Buffer]) -> None:
        self._memory, self._tensors = memory, tensors
        self.maps: dict[TensorMap, Val] = {}

    def parameters(self) -> list[str]:
        return [f"ptr {MAP_ATTRIBUTES} {each.text}" for each in self.maps.values()]

    def emit(self, command: Command) -> None:
        memory, name, operands = self._memory, command.name, command.operands
        if name.startswith("copies"):
            if memory.values.unit.target.has("cp.async"):
                call = f"wait.group(i32 {operands[0].lo})" if operands else "commit.group()"
                memory.code.do(f"call void @llvm.nvvm.cp.async.{call}")
        elif name == "wgmma.wait":
            inline_ptx(memory, f"wgmma.wait_group.sync.aligned {operands[0].lo};")
        elif command.view:
            self._bulk_copy(command.view, *operands)
        else:
            buffers = [each.buffer for each in operands if isinstance(each, Read)]
            inline_ptx(memory, _PTX[name], [*map(self._word, operands)], 0, *buffers)

    def _word(self, operand: Expr) -> Val:
        if isinstance(operand, Read):
            return shared_address(self._memory, operand)
        return self._memory.code.resize(self._memory.values(operand), "i32")

    def _bulk_copy(self, view: BulkView, to: Expr, mbarrier: Expr, source: Expr, *at: Expr) -> None:
        assert isinstance(source, Read) and isinstance(to, Read) and isinstance(to.buffer, Shared)
        size, tensor = source.dtype.bytes, self._tensors.index(source.buffer)
        strides = tuple(size * each for each in view.strides[1:])
        described = TensorMap(tensor, size, view.shape, strides, view.box, to.buffer.swizzle_bytes)
        pointer = self.maps.setdefault(described, Val(f"%map{len(self.maps)}", "ptr"))
        corner = ", ".join(f"${n}" for n in range(3, 3 + len(at)))
        text = (
            f"cp.async.bulk.tensor.{len(at)}d.shared::cluster.global.mbarrier::complete_tx::bytes "
            f"[$0], [$1, {{{corner}}}], [$2];"
        )
        operands = [self._word(to), pointer, *map(self._word, (mbarrier, *at))]
        inline_ptx(self._memory, text, operands, 0, to.buffer)
