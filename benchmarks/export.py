"""An ONNX model as an exported C program, against the same model through the JIT."""

import argparse
import json
import re
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

import tensorsched as ts
from tensorsched.target import resolve_target

# It prints the seconds of opening, and for each line that it reads those of a round of calls.
PROGRAM = r"""
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include "model.h"

enum { COUNT = sizeof (size_t[]){BYTES} / sizeof (size_t), HUGE_PAGE = 2 << 20 };

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static void check(int status) {
    if (status) fprintf(stderr, "%s\n", model_message(status)), exit(1);
}

int main(void) {
    size_t bytes[] = {BYTES};
    void *x[COUNT];
    FILE *inputs = fopen("inputs", "rb"), *outputs = fopen("outputs", "wb");
    for (int n = 0; n < COUNT; n++) {
        int is_large = bytes[n] >= HUGE_PAGE;
        if (posix_memalign(&x[n], is_large ? HUGE_PAGE : 64, bytes[n])) return 1;
        if (is_large) madvise(x[n], bytes[n], MADV_HUGEPAGE);
        if (n < INPUTS && fread(x[n], 1, bytes[n], inputs) != bytes[n]) return 1;
    }
    model_model *model;
    double start = now();
    check(model_open(&model, "model.weights", THREADS));
    for (printf("%.9f\n", now() - start); !fflush(stdout) && getchar() != EOF;) {
        for (int n = 0; n <= CALLS; n++) {
            start = now();
            check(model_run(model, ARGUMENTS));
            if (n) printf("%.9f ", now() - start);
        }
        putchar('\n');
    }
    for (int n = INPUTS; n < COUNT; n++) fwrite(x[n], 1, bytes[n], outputs);
    model_close(model);
    return fclose(outputs);
}
"""
# Longer than an idle worker spins, so that neither side's threads disturb the other's.
PAUSE_SECONDS = 0.005
# Code for any size has other schedules than fixed code, and so may sum in another order.
TOLERANCE = 1e-4


def build_program(folder: Path, given: dict[str, np.ndarray], results: tuple, calls: int) -> None:
    described = json.loads((folder / "model.tensorsched.json").read_text())
    inputs = [given[each["name"]].astype(each["dtype"]) for each in described["inputs"]]
    (folder / "inputs").write_bytes(b"".join(each.tobytes() for each in inputs))
    (folder / "main.c").write_text(PROGRAM)
    arguments = [f"x[{n}]" for n in range(len(inputs) + len(results))]
    if sizes := [inputs[x["argument"]].shape[x["axis"]] for x in described.get("sizes", ())]:
        arguments.insert(0, f"(int64_t[]){{{','.join(map(str, sizes))}}}")
    macros = {
        "BYTES": ",".join(str(each.nbytes) for each in (*inputs, *results)),
        "ARGUMENTS": ",".join(arguments),
        "INPUTS": len(described["inputs"]),
        "THREADS": resolve_target("cpu").threads,
        "CALLS": calls,
    }
    defined = [f"-D{name}={value}" for name, value in macros.items()]
    command = ["cc", "-O2", *defined, "main.c", "model.o", "-lm", "-pthread", "-o", "main"]
    subprocess.run(command, cwd=folder, check=True)


def placeholders(model, given: dict[str, np.ndarray]) -> dict[str, ts.Tensor]:
    """The inputs, with a size for each dimension that the model names."""
    found = {}
    for port in (each for each in model.inputs if each.name in given):
        array = given[port.name]
        pairs = zip(port.shape or array.shape, array.shape, strict=True)
        shape = [ts.size(name) if isinstance(name, str) else extent for name, extent in pairs]
        found[port.name] = ts.placeholder(shape, array.dtype, name=port.name)
    return found


def largest_difference(data: bytes, results: tuple) -> float:
    """Between the arrays in `data` and `results`, as a share of each result's largest value."""
    offset, shares = 0, []
    for wanted in results:
        got = np.ndarray(wanted.shape, wanted.dtype, data, offset).astype(float)
        scale = np.abs(wanted.astype(float)).max(initial=0) or 1
        shares.append(np.abs(got - wanted.astype(float)).max(initial=0) / scale)
        offset += wanted.nbytes
    return float(np.max(shares))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.export", description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("inputs", type=Path, help="an .npz file with each input under its name")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--calls", type=int, default=5, help="timed calls of each side in a round")
    parser.add_argument(
        "--any-size", action="store_true", help="export for any size; the JIT keeps fixed shapes"
    )
    options = parser.parse_args()
    model, given = ts.from_onnx(options.model), dict(np.load(options.inputs))
    results = model(**given)
    results = results if isinstance(results, tuple) else (results,)
    examples = placeholders(model, given) if options.any_size else given
    with tempfile.TemporaryDirectory() as name:
        folder, start = Path(name), time.perf_counter()
        model.graph(**examples).export(folder, name="model")
        exporting = time.perf_counter() - start
        build_program(folder, given, results, options.calls)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen("./main", cwd=folder, text=True, **pipes) as program:
            opening, rounds = float(program.stdout.readline()), []
            for _ in range(options.rounds):
                time.sleep(PAUSE_SECONDS)
                print(file=program.stdin, flush=True)
                in_c = statistics.median(map(float, program.stdout.readline().split()))
                time.sleep(PAUSE_SECONDS)
                rounds.append((in_c, median_seconds(model, given, options.calls)))
            status = Path(f"/proc/{program.pid}/status").read_text()
        held, peak = (int(re.search(rf"Vm{x}:\s*(\d+)", status)[1]) >> 10 for x in ("RSS", "HWM"))
        stored = sum(path.stat().st_size for path in folder.glob("*.weights")) >> 20
        answers = (folder / "outputs").read_bytes()
    in_c, in_python = (1000 * statistics.median(side) for side in zip(*rounds, strict=True))
    ratios = sorted(ours / theirs for ours, theirs in rounds)
    target = resolve_target("cpu")
    print(f"{options.model.name} on {target.chip}, {target.threads} threads")
    print(f"export {exporting:.1f} s, open {opening:.2f} s")
    print(f"weights {stored} MiB; the C program holds {held} MiB, and {peak} MiB at its peak")
    print(f"C program {in_c:.2f} ms, JIT {in_python:.2f} ms")
    print(
        f"C / JIT by round: median {statistics.median(ratios):.3f}, "
        f"from {ratios[0]:.3f} to {ratios[-1]:.3f}"
    )
    if options.any_size:
        difference = largest_difference(answers, results)
        print(f"the answers differ by {difference:.1e} of their largest value")
        return int(not difference < TOLERANCE)
    same = answers == b"".join(each.tobytes() for each in results)
    print("the answers are identical" if same else "THE ANSWERS DIFFER")
    return int(not same)


def median_seconds(model, given: dict[str, np.ndarray], calls: int) -> float:
    """As in the C program, a first call that refills the caches is not counted."""
    seconds = []
    for _ in range(1 + calls):
        start = time.perf_counter()
        model(**given)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])


if __name__ == "__main__":
    raise SystemExit(main())
