"""What one process needs to run work: its device, memory, signals and traces."""
