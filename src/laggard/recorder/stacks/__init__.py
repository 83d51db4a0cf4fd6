"""The `stacks` rows: where the training thread is."""
