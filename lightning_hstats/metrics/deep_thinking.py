"""Settling depth and the deep-thinking ratio."""

from numbers import Real
from typing import Any

import torch
from torch import Tensor

from lightning_hstats.errors import SetupError
from lightning_hstats.functional.jsd import deep_from, settling_depth
from lightning_hstats.metrics.mergeable import Mergeable


class DeepThinking(Mergeable):
    """Computes how deep in the model each token's prediction settles.

    Args:
        threshold: A token has settled once its divergence is at most this many bits.
        depth_fraction: A token that settles at or after this fraction of the layers is deep-thinking.
        kwargs: Passed to `torchmetrics.Metric`.

    Example:
        >>> metric = DeepThinking(depth_fraction=0.75)
        >>> metric.update(torch.tensor([[0.9, 0.1], [0.8, 0.1], [0.2, 0.1], [0.0, 0.0]]))
        >>> float(metric.compute()["deep_thinking_ratio"])
        0.5
    """

    tokens: Tensor  # count, deep count, sum of c / n
    by_layer: Tensor  # [layers, 2]: count, sum of the divergence

    def __init__(self, *, threshold: float = 0.5, depth_fraction: float = 0.85, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        for name, value in (("threshold", threshold), ("depth_fraction", depth_fraction)):
            if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1:
                raise SetupError(f"`{name}` must be a number from 0 to 1, but is {value!r}.")
        if not depth_fraction:
            raise SetupError("`depth_fraction` must be above 0, or every token would be deep-thinking.")
        self.threshold, self.depth_fraction = float(threshold), float(depth_fraction)
        self.declare("tokens", (3,), "sum")
        self.declare("by_layer", (0, 2), "sum")

    def update(self, divergence: Tensor, mask: Tensor | None = None) -> None:
        """Add tokens.

        Args:
            divergence: ``[layers, ...]``, each layer's divergence from the last layer, in bits.
            mask: ``[...]``, true for the tokens to count.
        """
        layers = len(divergence)
        self.grow(layers, "by_layer")
        divergence = divergence.detach().reshape(layers, -1).double()
        depth = settling_depth(divergence, self.threshold)
        depth = depth if mask is None else depth * mask.flatten().bool()
        count, deep = (depth > 0).sum(), (depth >= deep_from(layers, self.depth_fraction)).sum()
        self.tokens += torch.stack([count, deep, depth.sum().double() / layers])
        self.by_layer[:layers, 0] += count
        self.by_layer[:layers, 1] += torch.where(depth > 0, divergence, 0.0).sum(1)

    def compute(self) -> dict[str, Tensor]:
        """Compute the statistics of all tokens so far.

        Returns:
            A dict with ``jsd`` (the mean per layer), ``deep_thinking_ratio``, and ``settling_depth`` (the mean fraction
                of the layers that a token needs to settle).
        """
        return {
            "jsd": self.by_layer[:, 1] / self.by_layer[:, 0],
            "deep_thinking_ratio": self.tokens[1] / self.tokens[0],
            "settling_depth": self.tokens[2] / self.tokens[0],
        }
