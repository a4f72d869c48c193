"""Proving the mistakes that make a run wrong from its first step: a file for each family of them."""
