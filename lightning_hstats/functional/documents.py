"""The documents of some tokens that are laid end to end, and how hard each is. Nothing here waits for the device."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

NEIGHBOURS = 16  # documents on each side, with which one is compared
_LEAST_NEIGHBOURS = 4
_PRIOR_TOKENS = 16  # a document of so many tokens gets half of its excess as its score


class Documents(NamedTuple):
    """``[size]`` tensors. Places past the last document have a length of 0."""

    first: Tensor  # the index of its first token
    length: Tensor  # its tokens, without padding
    trained: Tensor  # its targets
    scored: Tensor  # those whose loss is known
    loss: Tensor  # their sum, in float64


def documents(
    starts: Tensor, token_mask: Tensor, trained: Tensor, scored: Tensor, losses: Tensor, size: int
) -> Documents:
    """Add up ``[tokens]`` values by document. If there are more than ``size``, the last takes the rest.

    >>> yes = torch.ones(3, dtype=torch.bool)
    >>> found = documents(torch.tensor([True, False, True]), yes, yes, yes, torch.tensor([1.0, 2.0, 4.0]), 3)
    >>> found.length.tolist(), found.loss.tolist()
    ([2, 1, 0], [3.0, 4.0, 0.0])
    """
    number = starts.cumsum(0)
    first = torch.searchsorted(number, torch.arange(1, size + 1, device=starts.device))
    bounds = pad(first, (0, 1), value=len(starts))
    counts = pad(torch.stack([token_mask, trained, scored]).cumsum(1), (1, 0))[:, bounds].diff()
    terms = losses.double().where(scored, 0)
    total = terms.new_zeros(size).index_add_(0, (number - 1).clamp_(0, size - 1), terms)
    return Documents(first, counts[0], counts[1], counts[2], total)


class Hardness(NamedTuple):
    usual: Tensor  # [size]: the mean loss of the documents around each
    score: Tensor  # [size]: its excess over that in nats, shrunk where it has few tokens; -inf if it has no loss
    latest: Tensor  # [NEIGHBOURS]: `earlier` for the documents that follow


def hardness(found: Documents, earlier: Tensor) -> Hardness:
    """Compare each document with the median of those before it and of those after it, whichever is higher.

    So neither a loss that falls nor a jump to another level makes a document stand out.

    Args:
        earlier: ``[NEIGHBOURS]`` mean losses of the documents before these, or NaN.
    """
    means, size = found.loss / found.scored, len(found.loss)
    has_loss = means.isfinite()
    order = (~has_loss).to(torch.uint8).argsort(stable=True)
    in_order = pad(torch.cat([earlier, means.where(has_loss, math.nan)[order]]), (0, NEIGHBOURS), value=math.nan)
    windows = in_order.unfold(0, NEIGHBOURS, 1).sort(1).values  # with NaN last
    known = (~windows.isnan()).sum(1, keepdim=True)
    medians = windows.gather(1, known // 2)[:, 0]
    sides = medians.where(known[:, 0] >= _LEAST_NEIGHBOURS, math.nan)
    usual = torch.fmax(sides[:size], sides[NEIGHBOURS + 1 :])
    usual = usual.where(~usual.isnan(), medians[NEIGHBOURS // 2 :][:size])  # a run of very few documents
    usual = usual[(has_loss.cumsum(0) - 1).clamp_min(0)]
    score = (means - usual) * found.scored / (found.scored + _PRIOR_TOKENS)
    latest = in_order[has_loss.sum() + torch.arange(NEIGHBOURS, device=means.device)]
    return Hardness(usual, score.where(has_loss, -math.inf), latest)


def excerpt_places(length: Tensor, size: int) -> Tensor:
    """Return ``[documents, size]`` places in documents of these lengths: of a longer one, its start and its end.

    >>> excerpt_places(torch.tensor([10]), 4).tolist()
    [[0, 1, 8, 9]]
    """
    places = torch.arange(size, device=length.device)
    return places + (length[:, None] - size).clamp_min(0) * (places >= size // 2)
