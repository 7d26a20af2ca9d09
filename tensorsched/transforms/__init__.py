"""Transformations of compute definitions into others: reverse-mode differentiation and batching."""
