"""Gathers what the readers give, and replays it in step order."""
