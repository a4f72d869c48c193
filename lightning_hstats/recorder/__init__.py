"""One step's course: what is due, capture, reduce, emit."""

from lightning_hstats.recorder.recorder import Recorder

__all__ = ["Recorder"]
