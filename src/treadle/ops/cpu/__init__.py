"""Hand-written paths for the CPU."""
