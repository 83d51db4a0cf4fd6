"""Kafka in and out: connections, the wire formats, and the workers' checkpoints."""
