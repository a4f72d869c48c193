"""The Jensen-Shannon divergence between layers' predictions, and settling depth."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

_LOGITS_AT_ONCE = 2**24  # 64 MB in float32
_LOWEST_LOGIT = -60.0  # relative to the largest; it keeps -inf and slow subnormal numbers out, and adds 1e-26 a word


def _distribution(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Unnormalised probabilities ``[rows, words]``, their sums ``[rows, 1]``, and the entropy in nats ``[rows]``."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    shifted = (logits - logits.amax(-1, keepdim=True)).clamp_min_(_LOWEST_LOGIT)
    weights = shifted.exp()
    total = weights.sum(-1, keepdim=True)
    return weights, total, total[:, 0].log() - shifted.mul_(weights).sum(-1) / total[:, 0]


def _against(p: Tensor, p_entropy: Tensor, logits: Tensor) -> Tensor:
    """The JSD in bits between probabilities and logits, both ``[rows, words]``."""
    # A CPU is fastest on a few rows at a time, which stay in cache.
    rows = max(2, 2**18 // logits.shape[-1]) if logits.is_cpu else len(logits)
    nats = []
    for p_part, entropy_part, part in zip(p.split(rows), p_entropy.split(rows), logits.split(rows), strict=True):
        weights, total, entropy = _distribution(part)
        both = torch.addcmul(p_part, weights, total.reciprocal(), out=weights)  # twice the mixture
        nats.append(both.log().mul_(both).sum(-1) + entropy_part + entropy)
    return (1 - torch.cat(nats) / (2 * math.log(2))).clamp(0, 1)


def jsd(first: Tensor, second: Tensor) -> Tensor:
    """The divergence in bits, not its root, between two ``[rows, words]`` logits.

    >>> jsd(torch.tensor([[0.0, -torch.inf]]), torch.tensor([[-torch.inf, 0.0]]))
    tensor([1.])
    """
    weights, total, entropy = _distribution(first)
    return _against(weights.div_(total), entropy, second)


def layer_jsd(states: Tensor, readout: Callable[[Tensor], Tensor], words: int) -> Tensor:
    """``[layers, tokens]``: each layer's divergence from the last, for ``[layers, tokens, width]`` states.

    ``readout`` turns ``[rows, width]`` into ``[rows, words]`` logits, and is given a bounded number of rows.
    """
    chunks = -(-states.shape[1] * words // _LOGITS_AT_ONCE)
    parts = []
    for chunk in states.tensor_split(max(1, min(chunks, states.shape[1])), dim=1):
        weights, total, entropy = _distribution(readout(chunk[-1]))
        final = weights.div_(total)
        earlier = [_against(final, entropy, readout(layer)) for layer in chunk[:-1]]
        parts.append(torch.stack([*earlier, entropy * 0]))  # 0, unless the logits are not finite
    return torch.cat(parts, dim=1)


def settling_depth(divergence: Tensor, threshold: float) -> Tensor:
    """``[layers, tokens]`` to ``[tokens]``: how many layers have run when it is first at or below ``threshold``.

    A token with a non-finite divergence gets 0.

    >>> settling_depth(torch.tensor([0.96, 0.78, 0.36, 0.6, 0.0])[:, None], 0.5)
    tensor([3])
    """
    unsettled = (divergence > threshold).long().cumprod(0).sum(0)
    return torch.where(divergence.isfinite().all(0), unsettled + 1, 0)


def deep_from(layers: int, depth_fraction: float) -> int:
    """The least settling depth that is deep-thinking."""
    return max(1, math.ceil(round(depth_fraction * layers, 9)))  # 0.55 * 100 is a little over 55
