"""Measuring each step's signals, judging them, finding the culprit, and telling people."""
