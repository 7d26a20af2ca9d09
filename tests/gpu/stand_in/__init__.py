"""A stand-in for NVIDIA's driver, under the real cuda-bindings or pycuda.

`build_library` makes a libcuda.so.1 whose every function calls `Driver`'s method of that name. It
is as strict as the real one about contexts, addresses, arguments, shared memory and captures. Its
work is as late as CUDA allows, so that a missing wait gives a wrong answer. Kernels run on the
simulator.
"""

import contextlib
import ctypes
import importlib.util
import os
import re
import subprocess
from pathlib import Path

from tests.gpu.stand_in.driver import MEMORY_BYTES, Driver
from tests.gpu.stand_in.kernels import compile_twins

__all__ = ["DRIVER", "IS_STAND_IN", "MEMORY_BYTES", "build_library", "doing_nothing", "serve"]

IS_STAND_IN = "STAND_IN_FOLDER" in os.environ
_MOST_ARGUMENTS = 12
_SHIM = """
int PyGILState_Ensure(void); void PyGILState_Release(int); void PyErr_Print(void);
void *PyImport_ImportModule(const char *), *PyObject_CallMethod(void *, const char *, const char *);
int (*handler)(const char *, unsigned long *), is_idle;
static int call(const char *name, unsigned long *arguments) {
    if (is_idle) return 0;
    if (!handler) {
        int state = PyGILState_Ensure();
        void *module = PyImport_ImportModule("tests.gpu.stand_in");
        if (!module || !PyObject_CallMethod(module, "serve", 0)) PyErr_Print();
        PyGILState_Release(state);
    }
    return handler(name, arguments);
}
"""


def build_library(folder, compiler):
    """Gives the environment of a process that is to find it."""
    names = {name for name in dir(Driver) if re.match("cu[A-Z]", name)}
    if pycuda := importlib.util.find_spec("pycuda"):  # All that it imports must exist.
        (extension,) = Path(*pycuda.submodule_search_locations).glob("_driver*.so")
        names |= {each.decode() for each in re.findall(rb"\0(cu[A-Z]\w+)", extension.read_bytes())}
    values = [f"a{n}" for n in range(_MOST_ARGUMENTS)]
    parameters = ", ".join(f"unsigned long {each}" for each in values)
    array = f"(unsigned long[]){{{', '.join(values)}}}"
    functions = (
        f'int {name}({parameters}) {{ return call("{name}", {array}); }}' for name in sorted(names)
    )
    command = [compiler, "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o"]
    source = "\n".join([_SHIM, *functions])
    subprocess.run([*command, Path(folder, "libcuda.so.1")], input=source, text=True, check=True)
    places = dict.fromkeys(["LD_LIBRARY_PATH", "STAND_IN_FOLDER", "TMPDIR"], str(folder))
    return places | {"TENSORSCHED_CACHE_DIR": str(Path(folder, "cache"))}


DRIVER = Driver()
_HANDLER = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64))(
    DRIVER.handle
)


def serve():
    """Called by the library on its first use."""
    compile_twins()
    pointer = ctypes.cast(_HANDLER, ctypes.c_void_p).value
    ctypes.c_void_p.in_dll(ctypes.CDLL("libcuda.so.1"), "handler").value = pointer


@contextlib.contextmanager
def doing_nothing():
    """Meanwhile each function succeeds at once, with no Python and no effect."""
    flag = ctypes.c_int.in_dll(ctypes.CDLL("libcuda.so.1"), "is_idle")
    flag.value = 1
    try:
        yield
    finally:
        flag.value = 0
