"""Which axes of a kernel with sizes are joined into one."""

import tensorsched as ts
from tensorsched.graph.kernel_sizes import with_own_sizes
from tensorsched.language.tensor import computation_of


def ranks_of_a_product(*shapes):
    operands = [ts.placeholder(shape) for shape in shapes]
    kernel, _ = with_own_sizes(computation_of(operands, ts.ops.matmul(*operands)))
    return [len(array.shape) for array in kernel.inputs]


def test_axes_are_joined_only_if_they_run_as_one_loop():
    m, k, n = map(ts.size, "mkn")
    assert ranks_of_a_product((m, k, 8), (8, 8)) == [2, 2]
    assert ranks_of_a_product((m, k), (k, n)) == [2, 2]
