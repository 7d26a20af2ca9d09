"""The numbers that an export's functions return, and what each means."""

from tensorsched import limits
from tensorsched.codegen.module import Module
from tensorsched.ir.printer import quote
from tensorsched.language.arguments import SizeSource
from tensorsched.runtime.export import weights

_MESSAGES = {
    "OK": "no error",
    "BAD_ARGUMENT": "a pointer is null or not aligned to its type, an output overlaps another "
    "argument, or the thread count is negative",
    "NO_MEMORY": "there is not enough memory",
    "UNSUPPORTED_CPU": "this machine lacks instructions that the code needs",
    "UNREADABLE_WEIGHTS": "the weights file cannot be read. Check its path and permissions",
    "WRONG_WEIGHTS": weights.WRONG,
    "DAMAGED_WEIGHTS": weights.DAMAGED,
}
# Only an export with sizes has these.
_SIZE_MESSAGES = {
    "SIZE_OUT_OF_RANGE": "a size is out of range. Give {ranges}",
    "TOO_LARGE": f"with these sizes a tensor would have more than {limits.TENSOR_ELEMENTS:,} "
    "elements, which is the limit. Work on it in parts",
    "UNFIT_SIZES": "the sizes break the condition that this code was traced under: {condition}",
}
# Numbered from 0. Programs hold these numbers, so a new one goes at the end.
STATUSES = {name: n for n, name in enumerate(_MESSAGES | _SIZE_MESSAGES)} | {"BAD_INDEX": 100}


def messages_of(module: Module) -> dict[str, str]:
    """The statuses below `BAD_INDEX` that this module's export has, in order."""
    if not module.sizes:
        return _MESSAGES
    ranges = ", and ".join(map(range_text, module.sizes))
    return _MESSAGES | {
        name: message.format(ranges=ranges, condition=module.condition or "none")
        for name, message in _SIZE_MESSAGES.items()
    }


def range_text(size: SizeSource) -> str:
    return f"{quote(size.name)} from {size.least} to {size.most}"
