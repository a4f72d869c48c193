"""The Jensen-Shannon divergence between layers' predictions, and settling depth."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from lightning_hstats.functional.devices import on_host

_LOGITS_AT_ONCE = 2**23  # 32 MiB in float32: past that, glibc maps fresh pages for each tensor
_LOWEST_LOGIT = -60.0  # relative to the largest; it keeps -inf and slow subnormal numbers out, and adds 1e-26 a word


def _rows(logits: Tensor) -> int:
    """How many to work on at once. A CPU is fastest on a few, which stay in cache."""
    return max(2, 2**18 // logits.shape[-1]) if on_host(logits) else len(logits)


def _room(logits: Tensor, *shape: int) -> Tensor:
    return logits.new_empty(*shape, logits.shape[-1], dtype=torch.promote_types(logits.dtype, torch.float32))


def _weigh(logits: Tensor, weights: Tensor, scratch: Tensor) -> tuple[Tensor, Tensor]:
    """Fill in unnormalised probabilities ``w``, and return the sums of ``w`` and of ``w log w``, each ``[rows, 1]``."""
    torch.sub(logits, logits.amax(-1, keepdim=True).to(scratch.dtype), out=scratch).clamp_min_(_LOWEST_LOGIT)
    return torch.exp(scratch, out=weights).sum(-1, keepdim=True), scratch.mul_(weights).sum(-1, keepdim=True)


def _entropy(total: Tensor, weighted: Tensor) -> Tensor:
    return (total.log() - weighted / total)[:, 0]


def _distribution(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Probabilities ``[rows, vocab_size]``, and the entropy in nats ``[rows]``."""
    rows = _rows(logits)
    p, scratch, sums = _room(logits, len(logits)), _room(logits, min(rows, len(logits))), []
    for part, weights in zip(logits.split(rows), p.split(rows), strict=True):
        sums.append(_weigh(part, weights, scratch[: len(part)]))
        weights.div_(sums[-1][0])
    return p, _entropy(*map(torch.cat, zip(*sums, strict=True)))


def _against(p: Tensor, p_entropy: Tensor, logits: Tensor) -> Tensor:
    """The JSD in bits between probabilities and logits, both ``[rows, vocab_size]``."""
    rows = _rows(logits)
    (weights, scratch), sums = _room(logits, 2, min(rows, len(logits))), []
    for p_part, part in zip(p.split(rows), logits.split(rows), strict=True):
        if len(part) < len(weights):
            weights, scratch = weights[: len(part)], scratch[: len(part)]
        total, weighted = _weigh(part, weights, scratch)
        both = torch.addcmul(p_part, weights, total.reciprocal(), out=weights)  # twice the mixture
        sums.append((total, weighted, torch.log(both, out=scratch).mul_(both).sum(-1)))
    total, weighted, mixed = map(torch.cat, zip(*sums, strict=True))
    return (1 - (mixed + p_entropy + _entropy(total, weighted)) / (2 * math.log(2))).clamp(0, 1)


def jsd(first: Tensor, second: Tensor) -> Tensor:
    """The divergence in bits, not its root, between two ``[rows, vocab_size]`` logits.

    >>> jsd(torch.tensor([[0.0, -torch.inf]]), torch.tensor([[-torch.inf, 0.0]]))
    tensor([1.])
    """
    return _against(*_distribution(first), second)


def layer_jsd(
    states: Tensor, readout: Callable[[Tensor], Tensor], vocab_size: int, top_ids: Tensor | None = None
) -> Tensor:
    """Return each layer's divergence from the last, ``[layers, tokens]``, for ``[layers, tokens, width]`` states.

    ``readout`` turns ``[rows, width]`` into ``[rows, vocab_size]`` logits, and is given a bounded number of rows.
    ``top_ids``, ``[layers, tokens]``, is filled with each layer's likeliest token.
    """
    tokens = states.shape[1]
    chunks = max(1, min(-(-tokens * vocab_size // _LOGITS_AT_ONCE), tokens))
    # Made first, or its parts would fragment the heap.
    result = states.new_empty(len(states), tokens, dtype=torch.promote_types(states.dtype, torch.float32))

    def logits(layer: int, span: slice) -> Tensor:
        found = readout(states[layer, span])
        if top_ids is not None:
            top_ids[layer, span] = found.max(-1).indices  # on a CPU, quicker than `argmax`
        return found

    for span in (slice(tokens * chunk // chunks, tokens * (chunk + 1) // chunks) for chunk in range(chunks)):
        final, entropy = _distribution(logits(-1, span))
        result[-1, span] = entropy * 0  # 0, unless the logits are not finite
        for layer in range(len(states) - 1):
            result[layer, span] = _against(final, entropy, logits(layer, span))
    return result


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
