"""Sweeps: measuring idle nodes, and judging the measurements."""
