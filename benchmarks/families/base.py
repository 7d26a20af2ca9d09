"""What a family of cases has to say about itself."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import ml_dtypes  # noqa: F401 (teaches NumPy the name bfloat16)
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Way:
    """One idiom in which a peer can do the work. A peer is timed in its fastest correct one.

    `code` is a function of the inputs and then the constants. For ONNX it is text with one node
    a line, which calls these x0, x1... and its result y. Arrays reach the peer with their axes in
    the memory order that they have here.
    """

    name: str
    code: Any
    inputs: Sequence[Array]
    constants: Sequence[Array] = ()
    # Brings the result into the case's own layout for the check; it is never timed.
    restore: Callable[[Array], Array] = np.asarray
    # Inductor skips PyTorch idioms that it would only turn into another one on the list.
    eager_only: bool = False


Ways = Iterator[Way]


class Case(ABC):
    """A family with its sizes filled in.

    `define` and the peers' methods take the operands in the order of `shapes`. Each imports its
    own library, so that a process loads only the system that it times.
    """

    constant_names: ClassVar[tuple[str, ...]] = ()
    # Work that no library offers is reported apart from the score.
    scored: ClassVar[bool] = True

    @property
    @abstractmethod
    def shapes(self) -> Shapes:
        """Every operand's name and shape, constants last."""

    @property
    @abstractmethod
    def result_shape(self) -> tuple[int, ...]: ...

    @property
    @abstractmethod
    def flops(self) -> int:
        """Additions and multiplications in the direct algorithm."""

    # The operands differ from family to family, so these are typed as taking anything.
    @abstractmethod
    def define(self, *tensors: Any, **_: Any) -> Any:
        """The result as a tensorsched tensor."""

    @abstractmethod
    def numpy(self, *arrays: Any, **_: Any) -> Ways:
        """NumPy's idioms. The first one, run in float64, is also the reference."""

    @abstractmethod
    def torch(self, *arrays: Any, **_: Any) -> Ways: ...

    @abstractmethod
    def jax(self, *arrays: Any, **_: Any) -> Ways: ...

    @abstractmethod
    def onnx(self, *arrays: Any, **_: Any) -> Ways: ...

    @abstractmethod
    def tvm(self, *tensors: Any, **_: Any) -> Any:
        """The result as one of TVM's tensors."""

    def metaschedule(self, *arrays: Array) -> Ways:
        """One way, since each would take the whole tuning time."""
        count = len(arrays) - len(self.constant_names)
        yield Way("tuned", self.tvm, arrays[:count], arrays[count:])

    @property
    def dtypes(self) -> dict[str, str]:
        """In which a kernel takes each operand."""
        return dict.fromkeys(self.shapes, "float32")

    @property
    def result_dtype(self) -> str:
        return "float32"

    @property
    def bytes_read(self) -> int:
        sizes = {name: np.dtype(dtype).itemsize for name, dtype in self.dtypes.items()}
        return sum(sizes[name] * int(np.prod(shape)) for name, shape in self.shapes.items())

    @property
    def bytes_written(self) -> int:
        return 4 * int(np.prod(self.result_shape))

    def operands(self) -> dict[str, Array]:
        """Standard normal values for every operand, the same on each call."""
        rng = np.random.default_rng(0)
        return {name: rng.standard_normal(shape, np.float32) for name, shape in self.shapes.items()}

    def arrays(self, operands: dict[str, Array] | None = None) -> list[Array]:
        """The arguments of a kernel built from `declare()`."""
        operands = operands or self.operands()
        given = [name for name in operands if name not in self.constant_names]
        return [aligned(operands[name].astype(self.dtypes[name], copy=False)) for name in given]

    def declare(self, operands: dict[str, Array] | None = None) -> tuple[list[Any], Any]:
        """The `(inputs, output)` that `ts.build` and `autotune.tune` take."""
        import tensorsched as ts

        inputs = [
            ts.placeholder(shape, self.dtypes[name], name=name)
            for name, shape in self.shapes.items()
            if name not in self.constant_names
        ]
        constants = [
            ts.constant((operands or self.operands())[name], name=name)
            for name in self.constant_names
        ]
        return inputs, self.define(*inputs, *constants)

    def reference(self, operands: dict[str, Array] | None = None) -> Array:
        """The result in float64."""
        operands = operands or self.operands()
        way = next(self.numpy(*(a.astype(np.float64) for a in operands.values())))
        return way.restore(way.code(*way.inputs, *way.constants))


def aligned(array: Array) -> Array:
    """A copy that starts on a cache line and keeps the axes' order in memory."""
    order = np.argsort([-stride for stride in array.strides], kind="stable")
    raw = np.empty(array.nbytes + 64, np.uint8)
    flat = raw[-raw.ctypes.data % 64 :][: array.nbytes].view(array.dtype)
    copy = flat.reshape([array.shape[axis] for axis in order]).transpose(np.argsort(order))
    copy[...] = array
    return copy


def mismatch(result: Array, reference: Array, dtype: str = "float32") -> str | None:
    """Why `result` is not the answer, or None if it is."""
    if result.shape != reference.shape or result.dtype != dtype:
        return f"gave {result.dtype} {result.shape}, not {dtype} {reference.shape}"
    if result.dtype.kind != "f":
        return None if np.array_equal(result, reference) else "differs from the exact integers"
    # Cancellation leaves small elements with the absolute error of typical ones.
    typical = np.sqrt(np.mean(np.square(reference)))
    error = np.max(np.abs(result - reference) / (np.abs(reference) + typical))
    return None if error <= 1e-4 else f"differs from float64 by a relative {error:.2g}"
