"""From a schedule to loop IR: one pass a file, in the order that `pipeline` lists."""

from tensorsched.lowering.pipeline import loop_nests, lower_program

__all__ = ["loop_nests", "lower_program"]
