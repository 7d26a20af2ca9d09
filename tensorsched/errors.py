"""The exceptions that users see."""


class Error(Exception):
    """Base of every error that tensorsched raises on purpose."""


class ComputeError(Error):
    """A computation is declared in a way that has no meaning, or is past a limit."""


class ScheduleError(Error):
    """A scheduling step would change the result, or cannot be carried out."""


class DeviceError(Error):
    """A GPU is missing or has failed, or its simulator has found a fault."""


# What compiled code may raise. A fault's message that starts with none of these is about an index.
RAISABLE: dict[str, type[Exception]] = {
    each.__name__: each
    for each in (
        *(ArithmeticError, AssertionError, Exception, FloatingPointError, IndexError, KeyError),
        *(MemoryError, NotImplementedError, OverflowError, RuntimeError, TypeError, ValueError),
        ZeroDivisionError,
    )
}


def names_its_error(fault: str) -> bool:
    return fault.partition(": ")[0] in RAISABLE


def error_for(fault: str, index: int) -> Exception:
    name, _, text = fault.partition(": ")
    return RAISABLE[name](text) if names_its_error(fault) else IndexError(f"index {index} {fault}")
