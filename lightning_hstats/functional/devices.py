"""The one question that code asks before it chooses between a CPU's way and an accelerator's."""

from torch import Tensor

HOST: str | None = "cpu"  # tests and benchmarks change it, to run an accelerator's code on CPU tensors


def on_host(tensor: Tensor) -> bool:
    """Whether reading a tensor's values is free, and work on it gains more from the cache than from few launches."""
    return HOST == "cpu" and tensor.is_cpu
