"""Start-up, then one step's course: capture, reduce, judge, act, emit."""

from lightning_hstats.recorder.recorder import Recorder

__all__ = ["Recorder"]
