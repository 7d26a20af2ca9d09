"""An export of version 3 keeps opening. Never write the files in version_3 again.

tests/gpu/on_device_hopper.py runs it.
"""

import dataclasses
import json
from pathlib import Path

import pytest

import tensorsched as ts
from benchmarks.ptxas import PTXAS, assemble
from tensorsched.codegen.module import TensorMap
from tensorsched.runtime.export import manifest

SAMPLE = Path(__file__).with_name("version_3")
MANIFEST = "cuda" + manifest.SUFFIX


def test_it_opens_with_its_tensor_maps():
    assert "(x: float32[6, 32]) -> (y: float32[8, 32])" in repr(ts.load(SAMPLE))
    first, _ = manifest.read(SAMPLE / MANIFEST).module.launches.run
    assert first.maps == (TensorMap(0, 4, (32, 6), (128,), (32, 8), 0),)


def test_only_an_export_with_maps_takes_version_3(tmp_path):
    saved = manifest.read(SAMPLE / MANIFEST)
    plan = saved.module.launches
    plain = dataclasses.replace(plan, run=tuple(dataclasses.replace(x, maps=()) for x in plan.run))
    for launches, version in (plan, 3), (plain, 1):
        module = dataclasses.replace(saved.module, launches=launches)
        manifest.write(tmp_path, written := dataclasses.replace(saved, module=module))
        assert json.loads((tmp_path / MANIFEST).read_text())["version"] == version
        assert manifest.read(tmp_path / MANIFEST) == written


@pytest.mark.skipif(not PTXAS, reason="ptxas is not on PATH")
def test_its_code_assembles():
    assert assemble((SAMPLE / "cuda.ptx").read_text(), "sm_90a").registers
