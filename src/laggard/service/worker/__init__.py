"""`laggard worker`: runs the detectors on partitions of the telemetry topic."""
