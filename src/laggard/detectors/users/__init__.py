"""Detectors that users write."""
