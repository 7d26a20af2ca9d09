"""Whole programs: passes, placement, fusion, and one module for all their kernels."""
