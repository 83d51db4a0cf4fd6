"""Runs the health policy inside the server."""
