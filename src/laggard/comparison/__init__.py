"""Compares two runs: which part of the step changed, in which functions, on which ranks, and what differs."""
