"""Collects the functions of one LLVM module. Functions with the same text are emitted once."""

from collections.abc import Sequence

from tensorsched.codegen.native import problem_in
from tensorsched.codegen.text import Val
from tensorsched.errors import ScheduleError
from tensorsched.ir.expr import Buffer
from tensorsched.ir.printer import quote
from tensorsched.schedule.instruction_set import instruction_named
from tensorsched.target import Target

# A load whose mask is false in all lanes reads these zeros, which saves a branch.
ZEROS = Val("@zeros", "ptr")
ZERO_BYTES = 4096
# Without "no-builtins", LLVM would turn our loops into calls of memcpy.
ATTRIBUTES = 'attributes #0 = { noinline nounwind "no-builtins" }'


class Unit:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.shared_bytes = self.private_bytes = 0  # The most scratch for a nest, and for a task.
        # The names of the sizes that the code being written gets. With any, a task finds the size
        # of its scratch in the frame.
        self.sizes: Sequence[str] = ()
        self.overlapping: set[Buffer] = set()  # These may share memory, so are not `noalias`.
        self._names: dict[tuple[str, str], str] = {}

    def define(self, role: str, result: str, rest: str) -> str:
        """The name of a function with this result type, and these parameters and body."""
        return self._names.setdefault((result, rest), f"{role}{len(self._names)}")

    def instruction(self, name: str, args: Sequence[Val]) -> str:
        total, *operands = args
        listed = "".join(f", {each.type} %x{n}" for n, each in enumerate(operands))
        body = instruction_named(name)._llvm
        rest = f"({total.type} %total{listed}) alwaysinline {{\n{body}\n}}"
        is_new = (total.type, rest) not in self._names
        if is_new and (problem := problem_in(f"define {total.type} @f{rest}", self.target)):
            raise ScheduleError(
                f"the llvm of instruction {quote(name)} is not the body of a function that takes "
                f"({total.type} %total{listed}) and returns the new total. Mend it: {problem}"
            )
        return self.define("instruction", total.type, rest)

    def functions(self) -> list[str]:
        return [
            f"define internal {result} @{name}{rest}"
            for (result, rest), name in self._names.items()
        ]

    def __str__(self) -> str:
        data = [
            f"{ZEROS.text} = private constant [{ZERO_BYTES} x i8] zeroinitializer, align 64",
            f"@private_bytes = private constant i64 {self.private_bytes}",
            ATTRIBUTES,
        ]
        return "\n\n".join([*self.functions(), "\n".join(data)])
