"""Turning the Hugging Face Trainer's hooks into the engine's calls."""

from lightning_hstats.huggingface.callback import HStatsCallback

__all__ = ["HStatsCallback"]
