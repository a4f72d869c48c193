"""Judging how a run is doing, and acting on that."""
