"""Looking inside a model without training it."""

from lightning_hstats.inspection.model import inspect_model

__all__ = ["inspect_model"]
