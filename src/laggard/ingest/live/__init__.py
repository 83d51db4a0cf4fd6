"""Follows files while they are being written."""
