"""Finds input files and opens them within the limits."""
