"""Months of a cluster's life, for `study guard` and `study c4d`.

Quiet time is skipped. Each fault is emulated for a few minutes and shown to the real pipeline, each sweep is
emulated and shown to the real sweep rules, and the loop and scheduler of `simulate --managed` do the rest.
"""
