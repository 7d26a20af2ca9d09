"""Exports for chips other than this one, under qemu-user."""

import re

import numpy as np
import pytest

import tensorsched as ts
from benchmarks.cases import NarrowMatmul
from benchmarks.families.base import mismatch
from tensorsched.runtime.export import features
from tensorsched.target import _NAMED, resolve_target
from tests.export import examples
from tests.export.toolchain import CHIPS, Failed, call, compiler

AT = np.array([4, -1, 0])


@pytest.mark.parametrize("target", ["cpu:neoverse-n1", "cpu:neoverse-v1", "cpu:x86-64-v3"])
def test_a_network_is_right(tmp_path, target):
    compiler(resolve_target(target).arch)
    classify, image, wanted = examples.network(target)
    classify.graph(image).export(tmp_path, name="net")
    (got,) = call(tmp_path, "net", target, image, chip=CHIPS[target])
    np.testing.assert_allclose(got, wanted, rtol=1e-4)


@pytest.mark.parametrize("target", ["cpu:neoverse-n1", "cpu:neoverse-v1"])
@pytest.mark.parametrize("types", ["int8 int8", "uint8 int8", "bfloat16 bfloat16"])
def test_narrow_products_are_right_on_arm(tmp_path, types, target):
    compiler("aarch64")
    case = NarrowMatmul(33, 40, 50, tuple(types.split()))
    ts.build(*case.declare(), target=target).export(tmp_path)
    (got,) = call(tmp_path, "kernel", target, *case.arrays())
    assert mismatch(got.astype("float32"), case.reference()) is None


def test_a_networks_inner_loop_is_neon_multiply_adds():
    classify, image, _ = examples.network("cpu:neoverse-n1")
    text = classify.graph(image).source("asm")
    # A label, and what follows it with no other label up to a branch back to it.
    loops = re.findall(r"^(\.LBB\w+):.*\n((?:\t.*\n)*?)\t(?:b\.|cbn?z).*\s\1\n", text, re.M)
    bodies = [body.splitlines() for _, body in loops if "fmla" in body]
    counts = [(sum(bool(re.match(r"\tfmla\tv\d+\.4s", x)) for x in b), len(b)) for b in bodies]
    vector, every = max(counts)
    assert vector >= 16 and vector > every / 2
    assert not any("fmadd" in body for _, body in loops)


@pytest.mark.parametrize(
    ("target", "lacks"),
    [
        (
            "cpu:x86-64-v3",
            {
                CHIPS["cpu:x86-64"]: "sse3",
                "Nehalem": "avx",
                "SandyBridge": "avx2",
                "Haswell,-fma": "fma",
                "Haswell,-abm": "lzcnt",
                "Haswell,level=6": "avx2",
                "Haswell,-xsave": "the operating system's support for avx",
            },
        ),
        ("cpu:sapphirerapids", {"Haswell": "avx512f"}),
        ("cpu:neoverse-n1", {"cortex-a72": "lse"}),
        ("cpu:neoverse-v2", {"neoverse-n1": "sve", "a64fx": "rcpc"}),
    ],
)
def test_a_chip_that_lacks_an_instruction_gets_a_message(tmp_path, target, lacks):
    compiler(resolve_target(target).arch)
    examples.lookup(target).export(tmp_path)
    for chip, lack in lacks.items():
        with pytest.raises(Failed, match=f"this machine lacks {lack}, which kernel needs"):
            call(tmp_path, "kernel", target, AT, chip=chip)


@pytest.mark.parametrize("cpu", _NAMED)
def test_every_feature_of_a_named_target_is_checked(cpu):
    target = resolve_target(f"cpu:{cpu}")
    checked = {name for name, _ in features.probes(target)}
    assert target.features - checked <= resolve_target("cpu:x86-64").features
