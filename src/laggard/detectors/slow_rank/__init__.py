"""Ranks that are slower than their peers or their own past."""
