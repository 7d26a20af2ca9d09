"""A plugin for pytest, with which the tests of the simulator become tests of a GPU too.

    python -m pytest -p tests.gpu.with_gpu tests/gpu/test_families.py

Each call that the simulator finishes is made again on the GPU, on memory full of NaNs, and the test
gets the GPU's results. A kernel in which the simulator finds a fault never reaches the GPU.
"""

import faulthandler
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tensorsched as ts
from benchmarks.gpu.results import FAILED, FINISHED, PASSED, SKIPPED, STARTED, Results
from tensorsched.codegen import emit
from tensorsched.driver import library
from tensorsched.runtime.cuda import GpuKernel, run_on_poison
from tensorsched.runtime.cuda.context import context_of
from tensorsched.runtime.simulator import SimulatedKernel
from tensorsched.target import resolve_target


def pytest_addoption(parser):
    parser.addoption("--results", type=Path, help="a file of outcomes; its tests are left out")
    parser.addoption("--run", default="tests", help="the name of this run in that file")
    parser.addoption("--patience", type=float, default=120, help="seconds until a test is hung")


def pytest_configure(config):
    # A module from an earlier run's cache would come without the program to build again.
    cache = tempfile.TemporaryDirectory()
    config.add_cleanup(cache.cleanup)
    os.environ["TENSORSCHED_CACHE_DIR"] = cache.name
    repeater = Repeater()
    if path := config.getoption("results"):
        config.pluginmanager.register(Recorder(config, Results(path), repeater))


class Repeater:
    def __init__(self):
        self.count, self._emitted = 0, {}
        self._here = resolve_target("cuda").gpu.capability
        compiled, initialize = emit.Emitted.compiled, SimulatedKernel.__init__

        def remembering(emitted, target):
            module = compiled(emitted, target)
            if target.gpu and target.gpu.simulated:
                self._emitted[_identity(module)] = emitted, target
            return module

        def with_a_twin(kernel, module, constants, single, *others):
            initialize(kernel, module, constants, single, *others)
            if found := self._emitted.get(_identity(module)):
                kernel.__call__ = self._both(kernel.__call__, module, found, constants, single)

        emit.Emitted.compiled, SimulatedKernel.__init__ = remembering, with_a_twin

    def _on_gpu(self, twin, emitted, target, constants):
        """None if this GPU cannot run it, or if a test has edited its code by hand."""
        needed = target.gpu.capability
        if needed > self._here or emit.emit(emitted.program, target).llvm_ir != emitted.llvm_ir:
            return None
        real = target.unsimulated
        module = emit.emit(emitted.program, real).compiled(real)
        if needed != self._here and b".target sm_%da" % needed in module.code:
            return None
        return GpuKernel(replace(module, donors=twin.donors), constants, real, False, str, "")

    def _both(self, simulated, module, source, constants, single):
        loaded = []

        def call(*given, **options):
            fresh = simulated(*given, **options | {"out": None})
            if not loaded:
                loaded.append(self._on_gpu(module, *source, constants))
            if loaded[0] is None:
                return simulated(*given, **options)
            self.count += 1
            if options.get("out") is not None or any(each >= 0 for each in module.donors):
                results = loaded[0](*given, **options)
            else:
                results = tuple(map(_poisoned, [fresh] if single else fresh))
                run_on_poison(loaded[0], given, results)
            return results[0] if single else results

        return call


def _identity(module):
    return module.code, module.launches, module.tensors, module.faults


def _poisoned(like):
    result = np.empty_like(like)
    result.reshape(-1).view(np.uint8).fill(0xFF)
    return result


class Recorder:
    """Writes each outcome at once, and ends the process when a test hangs or spoils the GPU."""

    def __init__(self, config, results, repeater):
        self._results, self._repeater = results, repeater
        self._run, self._options = config.option.run, config.option
        self._errors = os.dup(sys.__stderr__.fileno())  # before pytest captures it again

    def pytest_collection_modifyitems(self, items):
        done = {step for step, x in self._results.read().items() if x["state"] in FINISHED}
        items[:] = [x for x in items if x.nodeid not in done and "stand_in" not in x.fixturenames]

    def pytest_runtest_logstart(self, nodeid):
        self._results.add(nodeid, state=STARTED, run=self._run)
        self._repeater.count, self._outcome = 0, {"state": PASSED}
        faulthandler.dump_traceback_later(self._options.patience, exit=True, file=self._errors)

    def pytest_runtest_logreport(self, report):
        if report.failed:
            self._outcome = {"state": FAILED, "message": _summary(report)}
        elif report.skipped:
            self._outcome = {"state": SKIPPED}

    def pytest_runtest_logfinish(self, nodeid):
        faulthandler.dump_traceback_later(self._options.patience, exit=True, file=self._errors)
        try:
            with context_of(0).current():
                library.call("cuCtxSynchronize")
        except ts.DeviceError as error:
            outcome = {"message": str(error)} | self._outcome | {"state": FAILED}
            self._results.add(nodeid, **outcome)
            pytest.exit("the GPU has faulted, and is of no more use to this process")
        self._results.add(nodeid, **self._outcome, repeated=self._repeater.count)
        faulthandler.cancel_dump_traceback_later()

    def pytest_sessionfinish(self, exitstatus):
        codes = pytest.ExitCode
        if exitstatus in (codes.OK, codes.TESTS_FAILED, codes.NO_TESTS_COLLECTED):
            self._results.add(self._run, state=PASSED)


def _summary(report):
    """The lines that pytest marks as the error."""
    lines = report.longreprtext.splitlines()
    return "\n".join([each for each in lines if each.startswith("E ")][:6] or lines[-6:])
