"""Linear layers in 8-bit integers on an x86 CPU, for inference."""
