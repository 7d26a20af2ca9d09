"""Traces loops and branches as regions."""
