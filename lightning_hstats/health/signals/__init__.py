"""Measuring a number for each step and block, and merging it over ranks."""
