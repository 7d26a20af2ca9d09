"""Tensor maps, on a kernel that was written by hand and so does not lean on our code generator."""

import ctypes
import dataclasses
from pathlib import Path

import numpy as np
import pytest

import tensorsched as ts
from tensorsched import runtime
from tensorsched.runtime.cuda import to_device
from tensorsched.runtime.export import manifest
from tensorsched.target import resolve_target
from tests.gpu.devices import calls_of, chain, counts_calls
from tests.gpu.stand_in.kernels import HAND_WRITTEN

SAMPLE = Path(__file__).parents[1] / "export" / "version_3"
PTX = (SAMPLE / "cuda.ptx").read_bytes()
MODULE = dataclasses.replace(manifest.read(SAMPLE / "cuda.tensorsched.json").module, code=PTX)
X = np.arange(6 * 32, dtype=np.float32).reshape(6, 32)
CAPABILITY = resolve_target("cuda").gpu.capability
on_hopper = pytest.mark.skipif(CAPABILITY != 90, reason="needs an sm_90")


def padded(rows):
    return np.pad(rows, [(0, 8 - len(rows)), (0, 0)])


def as_the_ptx_does(launch, addresses):
    def rows(address, count):
        return np.ctypeslib.as_array((ctypes.c_float * 32 * count).from_address(address))

    rows(addresses[1], 8)[:] = padded(rows(addresses[0], launch.maps[0].shape[1])) + 1


def loaded(module, constants=()):
    HAND_WRITTEN[PTX] = module, as_the_ptx_does
    return runtime.load(module, constants, resolve_target("cuda"), single=True, source=str)


def with_launches(module, setup, run):
    return dataclasses.replace(
        module, launches=dataclasses.replace(module.launches, setup=setup, run=run)
    )


@on_hopper
def test_an_export_with_maps_runs():
    HAND_WRITTEN[PTX] = MODULE, as_the_ptx_does
    np.testing.assert_array_equal(ts.load(SAMPLE)(X), padded(X) + 2)


@on_hopper
@pytest.mark.parametrize("launches", [1, 2])
def test_maps_follow_arguments_and_the_arena_under_calls_in_flight(launches):
    alone = dataclasses.replace(MODULE.launches.run[0], slots=(0, 1))
    kernel = loaded(MODULE if launches == 2 else with_launches(MODULE, (), (alone,)))
    inputs, wide = [to_device(X + n) for n in range(3)], to_device(np.zeros(40_000, np.float32))
    larger = chain(2, size=40_000)
    results = [*map(kernel, inputs)]
    larger(wide)  # which moves the arena
    results += map(kernel, inputs)
    wanted = [padded(X + n) + launches for n in range(3)]
    np.testing.assert_array_equal([each.get() for each in results], wanted * 2)


@on_hopper
def test_a_constant_has_a_map_in_the_setup_and_its_result_in_the_calls():
    first, second = MODULE.launches.run
    weights = {"inputs": (), "constants": MODULE.inputs, "derived": MODULE.launches.temporaries}
    setup, run = dataclasses.replace(first, slots=(1, 2)), dataclasses.replace(second, slots=(2, 0))
    module = with_launches(dataclasses.replace(MODULE, **weights), (setup,), (run,))
    np.testing.assert_array_equal(loaded(module, [X])(), padded(X) + 2)


@on_hopper
@counts_calls
def test_a_map_is_encoded_only_when_its_tensor_moves():
    kernel, given, other = loaded(MODULE), to_device(X), to_device(X)
    out = kernel(given)
    for argument, count in (given, 0), (other, 1), (other, 0):
        assert calls_of(lambda x=argument: kernel(x, out=out))["cuTensorMapEncodeTiled"] == count


@on_hopper
def test_a_map_that_the_driver_rejects_is_an_error_at_each_call():
    first, second = MODULE.launches.run
    too_wide = dataclasses.replace(first, maps=(first.maps[0]._replace(swizzle_bytes=32),))
    kernel, given = loaded(with_launches(MODULE, (), (too_wide, second))), to_device(X)
    for _ in range(2):
        with pytest.raises(ts.DeviceError, match="cuTensorMapEncodeTiled failed"):
            kernel(given)


@pytest.mark.skipif(CAPABILITY <= 90, reason="needs a chip after sm_90")
def test_a_later_chip_is_refused():
    with pytest.raises(ts.DeviceError, match="instructions that only sm_90 has"):
        ts.load(SAMPLE)(X)
