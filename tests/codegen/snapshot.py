"""Writes the LLVM IR that one source tree emits for some scripts. `diff.py` starts this file.

It runs with another commit's packages on its path, so it imports only what has the same name in
every commit since the first release. A script ends by calling `kernel`, `graph` or `check`.
"""

import json
import sys
from pathlib import Path

import tensorsched as ts
import tests.fuzz.check
from tensorsched.codegen import native
from tensorsched.target import resolve_target

builder = sys.modules[ts.build.__module__]


def code_of(script):
    texts = []

    def kernel(inputs, outputs, target, schedule=None, checked=False):
        computation, chip = builder.computation_of(inputs, outputs), resolve_target(target)
        if schedule is None:
            schedule = builder.schedule_for(computation, None, chip)
        emitted = builder.emitted_for(computation, schedule, chip, checked)
        texts.append(f"; record key: {builder.serial.key_of(computation)}")
        texts.append(f"; arena: {emitted.arena_bytes} + {emitted.thread_bytes} for each thread")
        for launch in emitted.launches.run if emitted.launches else ():
            texts.append(f"; launch: {launch.blocks} x {launch.threads}, {launch.shared_bytes}")
        texts.append(emitted.llvm_ir)

    def graph(compiled):
        texts.append(compiled.source("llvm"))

    def check(inputs, outputs, schedule, *, target, checked, **_):
        kernel([tensor for tensor, _ in inputs], outputs, target, schedule, checked)

    tests.fuzz.check.check = check
    exec(script, {"ts": ts, "kernel": kernel, "graph": graph})
    return "\n".join(texts) + "\n"


def main(tree, scripts, folder):
    assert Path(ts.__file__).is_relative_to(tree), f"{ts.__file__} is not in {tree}"
    # The emitted text decides the machine code, so LLVM need not optimise it.
    native.optimized_llvm = lambda llvm_ir, target: llvm_ir
    # The fuzzer turns the verifier on, which only takes time here.
    sys.modules[builder.lower_program.__module__].VERIFY = False
    for name, script in json.loads(scripts.read_text()).items():
        try:
            (folder / f"{name}.ll").write_text(code_of(script))
        except Exception as error:
            (folder / f"{name}.error").write_text(f"{type(error).__name__}: {error}\n")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
