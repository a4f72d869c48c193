"""Hooks that measure the training and evaluation passes as they run."""
