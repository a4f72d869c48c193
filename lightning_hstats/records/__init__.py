"""Frozen results. `views` draws them, `storage` stores them, and `reading` joins them into runs. None loads torch."""

# A kind of record is known once its file is imported, and can be drawn once the catalogue is.
from lightning_hstats.records import alerts, data, decoding, findings, jsd, jumps, loss, rewinds, trajectories  # noqa: F401
from lightning_hstats.records.views import catalogue  # noqa: F401
