"""Kinds of work, each with its operands, its cost and every system's ways to express it."""
