"""Finds users' files, and reads them as text or tables within the limits."""
