"""Turning the Hugging Face Trainer's hooks into the engine's calls."""

from lightning_hstats.huggingface.hstats import HStatsCallback

__all__ = ["HStatsCallback"]
