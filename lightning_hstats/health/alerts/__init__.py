"""The detector: signals in, alerts out. It needs no torch and does no I/O, so `replay` runs the same code."""
