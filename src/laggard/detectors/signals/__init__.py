"""Reduces a window's rows to the values per step and rank that the detectors read."""
