"""Slow connections, NICs, links and switches."""
