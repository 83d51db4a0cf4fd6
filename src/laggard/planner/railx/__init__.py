"""Designing a RailX: the split of its rails, its cost, and what is left of it after failures."""
