"""Scores findings against ground truth."""
