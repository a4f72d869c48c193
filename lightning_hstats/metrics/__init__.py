"""Mergeable state, as `torchmetrics.Metric` classes that also work on their own."""
