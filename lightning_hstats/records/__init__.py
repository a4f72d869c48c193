"""Frozen results with their figures, their stored form, and reading them back. Nothing here imports torch."""

# A kind of record is known once its file is imported.
from lightning_hstats.records import alerts, decoding, jsd, jumps, loss, trajectories  # noqa: F401
