"""PyTorch's own OpInfo samples, through the back end and against eager PyTorch.

`python -m tests.frontends.pytorch.opinfo` runs them all, and fails if any answer is wrong.

Many samples share one graph, which is handed to the back end as Dynamo would hand it over. If that
fails, each half of them is run again.
"""

import argparse
import copy
import gc
import itertools
import json
import logging
import math
import random
import re
import sys
import warnings
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch._guards import TracingContext, tracing
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from tensorsched.frontends.entries import Entries
from tensorsched.frontends.torch import backend, interpret, report
from tensorsched.frontends.torch.decompositions import decompositions
from tensorsched.frontends.torch.nodes import line_of
from tensorsched.frontends.torch.operators import lowering_of
from tensorsched.frontends.torch.tensors import TYPE_NAMES
from tensorsched.language import guards
from tests.frontends.pytorch.accuracy import mistake

TYPES = "float32", "int64", "bool", "bfloat16"
SAMPLES_A_GRAPH = 24

AGREED = "agreed, and all of it ran in our code"
PARTLY = "agreed, with part of it left to PyTorch"
LEFT = "agreed, with all of it left to PyTorch"
FIXED = "agreed, but other sizes would be compiled again"
NO_WORK = "agreed, but it is only views and never reached us"
UNCLAIMED = "skipped: it needs an operator or a type that we do not claim"
INVALID = "skipped: eager PyTorch refuses it"
UNCAPTURED = "skipped: PyTorch cannot capture it"
TIED = "skipped: PyTorch leaves the order of its ties open"
WRONG = "WRONG"
VERDICTS = AGREED, FIXED, PARTLY, LEFT, NO_WORK, UNCLAIMED, INVALID, UNCAPTURED, TIED, WRONG


class Claims(TorchDispatchMode):
    """Notes whether an eager call uses only operators and types that we may compile."""

    def __init__(self):
        super().__init__()
        self.is_claimed = True

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        # Capture removes writes in place, and takes apart what has a kernel in Python.
        is_replaced = operator._schema.is_mutable or operator.is_view or is_composite(operator)
        is_known = lowering_of(operator) or operator in decompositions() or is_replaced
        is_random = torch.Tag.nondeterministic_seeded in operator.tags and not lowering_of(operator)
        types = {each.dtype for each in tensors_in((args, result))}
        self.is_claimed &= bool(is_known) and not is_random and types <= TYPE_NAMES.keys()
        return result


def is_composite(operator):
    keys = torch._C.DispatchKey
    return bool({keys.CompositeImplicitAutograd, keys.Autograd} & operator.py_kernels.keys())


def tensors_in(tree):
    return [each for each in pytree.tree_leaves(tree) if isinstance(each, torch.Tensor)]


class Sample:
    def __init__(self, info, dtype, number, given):
        self.info, self.name = info, f"{info.full_name} {dtype} {number}"
        self.arguments = given.input, given.args, given.kwargs
        self.verdict, self.detail, self.wanted = None, "", None

    def function(self, first, args, kwargs):
        """The inputs are results too, since an operator may write to them."""
        return self.info.op(first, *args, **kwargs), tensors_in((first, args, kwargs))

    def run_eagerly(self):
        try:
            arguments = copy.deepcopy(self.arguments)
            with Claims() as claims:
                result = self.function(*arguments)
        except Exception as error:
            self.verdict, self.detail = INVALID, str(error)[:200]
        else:
            self.wanted = result
            has_places = self.arguments[2].get("return_indices") or "unpool" in self.info.name
            self.verdict = None if claims.is_claimed and not has_places else UNCLAIMED
            if self.info.name in ("sort", "argsort", "topk") and self.has_open_ties():
                self.verdict = TIED

    def has_open_ties(self):
        x, _, options = self.arguments
        return not options.get("stable") and x.unique().numel() < x.numel()

    def on_tensors(self):
        """The operator as a function of its tensors alone, which gives a list of tensors."""
        leaves, structure = pytree.tree_flatten(self.arguments)

        def sample(*tensors):
            given = iter(tensors)
            filled = [next(given) if isinstance(x, torch.Tensor) else x for x in leaves]
            return tensors_in(self.function(*pytree.tree_unflatten(filled, structure))[0])

        return sample

    def mistake_in(self, found):
        def tensors(*arguments):
            return tensors_in(self.function(*arguments))

        has_values = "empty" not in self.info.name
        return mistake(
            tensors, self.arguments, found, tensors_in(self.wanted), has_values=has_values
        )


def graph_of(samples):
    """Each sample is a line of its own, by which its operators are known after the capture."""
    graph, results = torch.fx.Graph(), []
    inputs = [[graph.placeholder(f"x{n}_{m}") for m, _ in enumerate(tensors_in(each.arguments))]
              for n, each in enumerate(samples)]  # fmt: skip
    for line, (sample, own) in enumerate(zip(samples, inputs, strict=True)):
        call = graph.call_function(sample.on_tensors(), tuple(own))
        call.meta["stack_trace"] = f'File "sample", line {line}'
        count = len(tensors_in(sample.wanted[0]))
        results += [torch.fx.Proxy(call)[n].node for n in range(count)]
    graph.output(tuple(results))
    return torch.fx.GraphModule(torch.nn.Module(), graph)


class Witness:
    """Which lines had operators that were left to PyTorch, and which had some that we ran."""

    def __init__(self):
        self.left, self.ours, self.has_begun = {}, set(), False
        self.pinned, self.not_generalised = set(), ""

    def leaving(self, reasons):
        self.has_begun = True
        self.left |= {line_of(node): f"{node.target}: {why}" for node, why in reasons.items()}

    def interpreting(self, module, inputs):
        results = interpret.interpret(module, inputs)
        self.ours |= set(map(line_of, module.graph.nodes))
        if assumed := guards.current.get():
            self.pinned.update(assumed.pinned.values())
        return results

    def warning(self, function, reason):
        self.not_generalised = reason

    def verdict(self, line):
        place = f"sample:{line}"
        if place in self.left:
            return (PARTLY if place in self.ours else LEFT), self.left[place]
        if place in self.pinned or self.not_generalised:
            return FIXED, self.not_generalised or "it needs a size's number"
        return (AGREED if place in self.ours else NO_WORK), ""


def compiled_results(samples, witness, symbolic):
    """For each sample, its results and then its inputs."""
    inputs = [copy.deepcopy(tensors_in(each.arguments)) for each in samples]
    flat = pytree.tree_leaves(inputs)
    with (
        mock.patch.object(report, "operators", witness.leaving),
        mock.patch("tensorsched.frontends.torch.programs.interpret", witness.interpreting),
        mock.patch.object(Entries, "_warn", witness.warning),
    ):
        sizes = ShapeEnv(allow_scalar_outputs=False, duck_shape=False)
        mode = FakeTensorMode(shape_env=sizes, static_shapes=not symbolic)
        examples = [mode.from_tensor(each, static_shapes=not symbolic) for each in flat]
        with tracing(TracingContext(mode)):
            run = backend(graph_of(samples), examples, options={"log": False})
        results = iter(run(*flat))
    return [
        [next(results) for _ in tensors_in(sample.wanted[0])] + own
        for sample, own in zip(samples, inputs, strict=True)
    ]


def judge(samples, symbolic):
    witness = Witness()
    try:
        results = compiled_results(samples, witness, symbolic)
        assert len(samples) == 1 or not witness.not_generalised, "One has fixed the others' sizes."
    except Exception as error:
        if len(samples) > 1:
            judge(samples[: len(samples) // 2], symbolic)
            judge(samples[len(samples) // 2 :], symbolic)
        else:
            samples[0].verdict = WRONG if witness.has_begun else UNCAPTURED
            samples[0].detail = f"{type(error).__name__}: {error}"[:300]
        return
    for line, (sample, found) in enumerate(zip(samples, results, strict=True)):
        if fault := sample.mistake_in(found):
            sample.verdict, sample.detail = WRONG, fault
        else:
            sample.verdict, sample.detail = witness.verdict(line)


def is_offered(info, dtype):
    return getattr(torch, dtype) in info.supported_dtypes("cpu")


def samples_of(info, dtype, *, extremes=False):
    if not is_offered(info, dtype):
        return []
    torch.default_generator.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    # OpInfo's own method wraps this function in bookkeeping that costs more than the samples.
    given = list(info.sample_inputs_func(info, "cpu", getattr(torch, dtype), False))
    if extremes:
        given = extreme_samples(info, given, getattr(torch, dtype))
        dtype += " extreme"
    return [Sample(info, dtype, number, each) for number, each in enumerate(given)]


def extreme_samples(info, given, dtype):
    """Element-wise operators get every extreme value. Others get a few in their largest sample."""
    if dtype.is_floating_point:
        sizes = 0, 1e-30, 1e-7, 0.5, 1, 2, 3, 20, 100, 1e4, 1e30, math.inf
        values = torch.tensor([math.nan, *sizes, *(-float(each) for each in sizes)]).to(dtype)
    else:
        ends = [] if dtype is torch.bool else [torch.iinfo(dtype).min, torch.iinfo(dtype).max]
        values = torch.tensor([*ends, -65, -3, -1, 1, 2, 64, 2**24 + 1]).to(dtype)
    if "attention" in info.name:  # Eager's kernel turns a query with a NaN into zeros. We keep it.
        values = values[1:]
    given = [each for each in given if getattr(each.input, "dtype", None) is dtype]
    given = [each for each in given if each.input.layout is torch.strided and each.input.numel()]
    if not given:
        return []
    sample = max(given, key=lambda each: each.input.numel())
    if isinstance(info, UnaryUfuncInfo):
        sample.input = values
    elif isinstance(info, BinaryUfuncInfo):
        sample.input, sample.args = values, (values[:, None].clone(),)
    else:
        sample.input = sample.input.clone(memory_format=torch.contiguous_format)
        flat = sample.input.view(-1)
        flat[0], flat[len(flat) // 2], flat[-1] = values[[-1, len(values) // 2, 0]]
    return [sample]


def run(samples, *, symbolic=False):
    """Gives each sample its verdict."""
    with torch.no_grad():
        for sample in samples:
            sample.run_eagerly()
        waiting = [each for each in samples if each.verdict is None]
        for start in range(0, len(waiting), SAMPLES_A_GRAPH):
            judge(waiting[start : start + SAMPLES_A_GRAPH], symbolic)


def chosen_samples(infos, dtype, most, extremes):
    for info in infos:
        samples = samples_of(info, dtype, extremes=extremes)
        yield from random.Random(0).sample(samples, min(most, len(samples))) if most else samples


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default=".*", help="a pattern for the operators' whole names")
    parser.add_argument("--types", nargs="+", default=TYPES)
    parser.add_argument("--most", type=int, help="a seeded choice of each operator's samples")
    parser.add_argument("--extremes", action="store_true", help="huge, tiny and infinite values")
    parser.add_argument("--symbolic", action="store_true", help="extents above 1 are symbolic")
    parser.add_argument("--journal", type=Path, help="keeps each verdict, so that a run can resume")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable()
    gc.freeze()  # so that collections do not walk all of PyTorch's modules

    done = {}
    if options.journal and options.journal.exists():
        done = {name: rest for name, *rest in map(json.loads, options.journal.open())}
    infos = [each for each in op_db if re.fullmatch(options.only, each.full_name)]
    counts = {dtype: Counter() for dtype in options.types}
    for dtype in options.types:
        chosen = chosen_samples(infos, dtype, options.most, options.extremes)
        while samples := list(itertools.islice(chosen, 4 * SAMPLES_A_GRAPH)):
            run(
                new := [each for each in samples if each.name not in done],
                symbolic=options.symbolic,
            )
            done |= {each.name: [each.verdict, each.detail] for each in new}
            if options.journal:
                with options.journal.open("a") as file:
                    file.writelines(json.dumps([x.name, *done[x.name]]) + "\n" for x in new)
            for sample in samples:
                verdict, detail = done[sample.name]
                counts[dtype][verdict] += 1
                if verdict in (WRONG, FIXED):
                    print(f"{sample.name}: {verdict}: {detail}", flush=True)

    print(*(f"{dtype:>9}" for dtype in counts))
    for verdict in VERDICTS:
        print(*(f"{each[verdict]:9}" for each in counts.values()), verdict)
    return any(each[WRONG] for each in counts.values())


if __name__ == "__main__":
    sys.exit(main())
