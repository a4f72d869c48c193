"""Frozen results, their stored form, and reading them back. Nothing here imports torch."""
