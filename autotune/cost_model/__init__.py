"""Predicts which schedules are fast, from their knobs and their loop IR, without running them."""
