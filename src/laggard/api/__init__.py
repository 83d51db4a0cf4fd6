"""The public functions: each joins readers, pipeline, emulator, planner and store for one task."""
