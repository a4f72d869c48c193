"""Frozen results. `views` draws them, `storage` stores them, and `reading` joins them into runs. None loads torch."""

# A kind of record is known once its file is imported.
from lightning_hstats.records import alerts, decoding, findings, jsd, jumps, loss, rewinds, trajectories  # noqa: F401
