"""Sorting, top-k and medians, declared with maps, reductions, scans and updates."""
