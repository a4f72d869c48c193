"""Turning Lightning's hooks into the engine's calls."""

from lightning_hstats.callback.hstats import HStats

__all__ = ["HStats"]
