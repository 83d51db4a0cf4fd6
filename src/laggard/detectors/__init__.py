"""From closed steps and heartbeats to findings. Nothing here does I/O."""
