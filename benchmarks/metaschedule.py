"""TVM's MetaSchedule as a peer. It pins packages, so it runs in an interpreter of its own:

python -m venv tvm-env
tvm-env/bin/pip install apache-tvm==0.27.* apache-tvm-ffi==0.1.14.post0 xgboost-cpu psutil \
    cloudpickle
python -m benchmarks.suite --cases conv_56 --tune 15 --tvm-python tvm-env/bin/python
"""

import math
import os
import tempfile
import time
from typing import Any

import numpy as np

from benchmarks.families.base import Array, Way

# An exception that passes through TVM keeps only its message.
TIME_IS_SPENT = "the tuning time is spent"


def build(module: Any, target: Any, _: Any = None) -> Any:
    """MetaSchedule's own build, less an import that costs it tens of seconds in every batch."""
    import tvm
    from tvm.s_tir.transform import RemoveWeightLayoutRewriteBlock

    return tvm.tirx.build(RemoveWeightLayoutRewriteBlock(skip_tensor_rewrite=True)(module), target)


def start() -> None:
    """That import, once, before any tuning time is counted."""
    import tvm.s_tir.tensor_intrin  # noqa: F401


def tune(function: Any, target: Any, seconds: float) -> tuple[Any, int]:
    """The best schedule and the number of trials.

    MetaSchedule has no time limit, so it stops with the first batch that ends past `seconds`.
    """
    from tvm.ir.utils import derived_object
    from tvm.s_tir import meta_schedule as ms

    deadline, database = time.perf_counter() + seconds, ms.database.MemoryDatabase()

    @derived_object
    class Deadline(ms.measure_callback.PyMeasureCallback):
        def apply(self, *_: Any) -> None:
            if time.perf_counter() > deadline:
                raise RuntimeError(TIME_IS_SPENT)

    with tempfile.TemporaryDirectory() as folder:
        try:
            ms.tune_tir(
                function,
                target,
                folder,
                max_trials_global=1_000_000,
                num_trials_per_iter=min(64, math.ceil(seconds / 5)),
                database=database,
                builder=ms.builder.LocalBuilder(f_build=build),
                measure_callbacks=[*ms.MeasureCallback.create("default"), Deadline()],
                num_tuning_cores=int(target.attrs["num-cores"]),
                seed=0,
            )
        except RuntimeError as error:
            if TIME_IS_SPENT not in str(error):
                raise
    schedule = ms.tir_integration.compile_tir(database, function, target)
    if schedule is None:
        raise ValueError(f"none of its {len(database)} trials ran")
    return schedule, len(database)


def bind(way: Way, seconds: float) -> Any:
    import tvm
    from tvm import te

    arrays: list[Array] = [np.ascontiguousarray(a) for a in (*way.inputs, *way.constants)]
    operands = [te.placeholder(a.shape, "float32", name=f"x{n}") for n, a in enumerate(arrays)]
    result = way.code(*operands)
    function, weights = te.create_prim_func([*operands, result]), len(way.inputs)
    if way.constants:
        function = function.with_attr("layout_free_buffers", [weights])
    cpu, cores = tvm.target.codegen.llvm_get_system_cpu(), len(os.sched_getaffinity(0))
    target = tvm.target.Target({"kind": "llvm", "mcpu": cpu, "num-cores": cores})
    schedule, trials = tune(function, target, seconds)

    # The layout that it chose for the weights is made once, outside the timed call.
    tensors = [tvm.runtime.tensor(a) for a in arrays]
    for step in schedule.trace.insts:
        if step.kind.name == "TransformLayout":
            tensors[weights] = step.inputs[1].map_tensor(tensors[weights])
    kernel, shape = build(schedule.mod, target)["main"], tuple(map(int, result.shape))

    def call() -> Any:
        out = tvm.runtime.empty(shape, "float32")
        kernel(*tensors, out)
        return out

    call.__dict__["facts"] = {"trials": trials, "cpu": cpu}
    return call
