"""Where records go: the event file, TensorBoard's stock tabs, other loggers and images."""

from lightning_hstats.outputs.dispatch import Outputs

__all__ = ["Outputs"]
