"""Searches for the fastest schedule of a computation on this machine."""
