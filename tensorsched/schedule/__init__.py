"""Schedules: the primitives, their legality, and the trace that records them."""

from tensorsched.schedule.custom_instruction import Instruction
from tensorsched.schedule.instruction_set import instruction
from tensorsched.schedule.schedule import Schedule
from tensorsched.schedule.stage import Axis, Stage

__all__ = ["Axis", "Instruction", "Schedule", "Stage", "instruction"]
