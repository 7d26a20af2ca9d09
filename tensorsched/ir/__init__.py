"""Expressions, statements and the index algebra that every level shares."""
