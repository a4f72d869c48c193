"""Snapshots of training in host memory, and going back to one after an instability."""
