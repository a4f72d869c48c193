"""Start-up, then one step's course: capture, reduce, judge, act, emit."""

from lightning_hstats.recorder.recorder import Recorder
from lightning_hstats.recorder.watching import watch

__all__ = ["Recorder", "watch"]
