"""Guard: takes nodes out of service, sweeps and repairs them, and returns them."""
