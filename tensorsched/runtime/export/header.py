"""An export as a C program sees it: its name and its header."""

import math
import re

from tensorsched import limits
from tensorsched.codegen.module import Module, Parameter
from tensorsched.errors import Error
from tensorsched.ir.printer import quote
from tensorsched.runtime.export.statuses import STATUSES, messages_of, range_text
from tensorsched.target import Target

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

{about_arguments}

typedef struct {name}_model {name}_model;

/* Checks the processor and makes a model, or sets *model to null.
   {about_weights}
   A call uses at most `threads` threads; 0 stands for the cores of the affinity mask. */
int {name}_open({name}_model **model, const char *weights, int threads);
{shapes_function}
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

_ABOUT_SIZES = """\
/* Each call takes an array of sizes:
{sizes} */
#define {upper}_SIZE_COUNT {size_count}
#define {upper}_INPUT_COUNT {input_count}
#define {upper}_OUTPUT_COUNT {output_count}

/* One argument at some sizes. `size` is its number of elements. */
typedef struct {name}_shape {{
    int64_t size, bytes, rank, extents[{most_axes}];
}} {name}_shape;"""

_SHAPES_FUNCTION = """
/* Writes the shape of each input and each output at these sizes. Either array may be null. */
int {name}_shapes(
    const {name}_model *model,
    const int64_t *sizes,
    {name}_shape *inputs,
    {name}_shape *outputs
);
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
    parameters = [f"{name}_model *model", *["const int64_t *sizes"] * bool(module.sizes)]
    for word, each in _arguments(module).items():
        qualifier = "const " if word.startswith("input") else ""
        c_type = _C_TYPES.get(each.dtype, f"{each.dtype}_t")
        about = f"{quote(each.name)}: {each.dtype}[{', '.join(map(str, each.shape))}]"
        parameters.append(f"{qualifier}{c_type} *{word} /* {_for_comment(about)} */")
    upper, statuses = name.upper(), [*messages_of(module), "BAD_INDEX"]
    about_weights = f"`weights` is the path of {name}.weights."
    return _HEADER.format(
        name=name,
        upper=upper,
        target=f"{target.arch} ({target.cpu})",
        statuses=",\n".join(f"    {upper}_{word} = {STATUSES[word]}" for word in statuses),
        about_arguments=(_about_sizes if module.sizes else _element_counts)(name, module),
        about_weights=about_weights if module.constants else "There are no `weights`: pass null.",
        shapes_function=_SHAPES_FUNCTION.format(name=name) if module.sizes else "",
        parameters=",\n    ".join(parameters),
    )


def _arguments(module: Module) -> dict[str, Parameter]:
    sides = {"input": module.inputs, "output": module.outputs}
    return {f"{role}{n}": each for role, side in sides.items() for n, each in enumerate(side)}


def _element_counts(name: str, module: Module) -> str:
    macros = (
        f"#define {name.upper()}_{word.upper()}_SIZE {math.prod(each.shape)}"
        for word, each in _arguments(module).items()
    )
    return "\n".join(["/* The number of elements in each argument. */", *macros])


def _about_sizes(name: str, module: Module) -> str:
    """A size's name stands only in comments, since it may be no identifier, or a keyword."""
    lines = [f"sizes[{n}]: {range_text(size)}" for n, size in enumerate(module.sizes)]
    lines += [f"They must meet the condition: {module.condition}"] * bool(module.condition)
    return _ABOUT_SIZES.format(
        name=name,
        upper=name.upper(),
        sizes="\n".join(f"   {_for_comment(line)}" for line in lines),
        size_count=len(module.sizes),
        input_count=len(module.inputs),
        output_count=len(module.outputs),
        most_axes=limits.RANK,
    )


def _for_comment(text: str) -> str:
    """The text's names are quoted already, so only a star beside a slash could end a comment."""
    return re.sub(r"\*(?=/)|(?<=/)\*", r"\\x2a", text)
