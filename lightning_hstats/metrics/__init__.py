"""Mergeable state, as `torchmetrics.Metric` classes that also work on their own."""

from lightning_hstats.metrics.deep_thinking import DeepThinking
from lightning_hstats.metrics.histogram import LogHistogram, TokenJumps
from lightning_hstats.metrics.loss_by_position import LossByPosition

__all__ = ["DeepThinking", "LogHistogram", "LossByPosition", "TokenJumps"]
