"""Traces NumPy code: NumPy's dispatch protocols turn each call into operators."""
