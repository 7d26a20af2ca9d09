"""An export as a C program sees it: the statuses, their messages, and the header."""

import math
import re

from tensorsched.codegen.module import Module, Parameter
from tensorsched.errors import Error
from tensorsched.ir.printer import quote
from tensorsched.runtime.export import weights
from tensorsched.target import Target

# Numbered from 0. Programs hold these numbers, so a new one goes at the end.
MESSAGES = {
    "OK": "no error",
    "BAD_ARGUMENT": "a pointer is null or not aligned to its type, an output overlaps another "
    "argument, or the thread count is negative",
    "NO_MEMORY": "there is not enough memory",
    "UNSUPPORTED_CPU": "this machine lacks instructions that the code needs",
    "UNREADABLE_WEIGHTS": "the weights file cannot be read. Check its path and permissions",
    "WRONG_WEIGHTS": weights.WRONG,
    "DAMAGED_WEIGHTS": weights.DAMAGED,
}
STATUSES = {name: n for n, name in enumerate(MESSAGES)} | {"BAD_INDEX": 100}

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,99}")
# With these, a file or a function would take the place of the C library's, or of our own.
_TAKEN = {
    "c",
    "m",
    "pthread",
    "stdbool",
    "stdint",
    "fts",
    "iconv",
    "mq",
    "sem",
    "shm",
    "llvm",
    "ts",
}
_C_TYPES = {
    "bool": "bool",
    "float16": "uint16_t",
    "bfloat16": "uint16_t",
    "float32": "float",
    "float64": "double",
}

_HEADER = """\
/* Exported by tensorsched for {target}. Link with {name}.o -lm -pthread, or with -l{name}. */
#ifndef TENSORSCHED_EXPORT_{name}
#define TENSORSCHED_EXPORT_{name}

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

/* Each status from {upper}_BAD_INDEX up is a place where an index from data was out of range. */
enum {{
{statuses}
}};

/* The number of elements in each argument. */
{sizes}

typedef struct {name}_model {name}_model;

/* Checks the processor and makes a model, or sets *model to null.
   {about_weights}
   A call uses at most `threads` threads; 0 stands for the cores of the affinity mask. */
int {name}_open({name}_model **model, const char *weights, int threads);

/* Arrays are dense and row-major, and outputs overlap nothing. Threads may call this at once. */
int {name}_run(
    {parameters}
);

/* Frees the model, once its calls have returned. The last to close also ends the threads. */
void {name}_close({name}_model *model);

/* What a status means. The text is never freed. */
const char *{name}_message(int status);

#ifdef __cplusplus
}}
#endif

#endif
"""


def check_name(name: object) -> None:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise Error(
            f"an export cannot be named {name!r}, since its name starts C identifiers. Use up to "
            "100 ASCII letters, digits and underscores, with a letter first."
        )
    if name in _TAKEN:
        raise Error(f"an export named {name!r} would clash with what it links to. Choose another.")


def header_text(name: str, module: Module, target: Target) -> str:
    upper, sizes, parameters = name.upper(), [], [f"{name}_model *model"]
    for role, qualifier, group in (
        ("input", "const ", module.inputs),
        ("output", "", module.outputs),
    ):
        for n, each in enumerate(group):
            sizes.append(f"#define {upper}_{role.upper()}{n}_SIZE {math.prod(each.shape)}")
            c_type = _C_TYPES.get(each.dtype, f"{each.dtype}_t")
            parameters.append(f"{qualifier}{c_type} *{role}{n} {_comment(each)}")
    about_weights = f"`weights` is the path of {name}.weights."
    return _HEADER.format(
        name=name,
        upper=upper,
        target=f"{target.arch} ({target.cpu})",
        statuses=",\n".join(f"    {upper}_{word} = {n}" for word, n in STATUSES.items()),
        sizes="\n".join(sizes),
        about_weights=about_weights if module.constants else "There are no `weights`: pass null.",
        parameters=",\n    ".join(parameters),
    )


def _comment(parameter: Parameter) -> str:
    name = quote(parameter.name).replace("*", r"\x2a")  # With no star, it cannot end the comment.
    return f"/* {name}: {parameter.dtype}{list(parameter.shape)} */"
