"""The what-if model, which prices everything that slows a job.

It replays a step's dependencies with some ranks' times made typical, after Lin et al., "Understanding
Stragglers in Large Model Training Using What-if Analysis" (OSDI 2025). They replay single operations. Here
a rank's operations are summed by step, and the waits that were measured correct the replay.
"""
