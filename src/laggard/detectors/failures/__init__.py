"""Stalls, hangs and crashes."""
