"""Profiling and tuning whole models, kernel by kernel."""
