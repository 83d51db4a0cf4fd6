"""Sweeps: stress tests of idle nodes, and the pass or fail verdicts on their measurements."""
