"""Each token's place in its document, and which next-token targets count."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

IGNORED = -100


class Rows(NamedTuple):
    """What a batch says of its tokens. The tensors are ``[batch, time]``, or ``[passes, batch, time]``."""

    ids: Tensor
    token_mask: Tensor  # bool: a real token, not padding
    restarts: Tensor | None = None  # bool: a document starts here
    end_id: int | None = None  # a document also starts after this token


class NextTokens(NamedTuple):
    """What the labels say."""

    targets: Tensor  # [batch, time]
    marks_ignored: Tensor  # a bool for each pass: the labels hold -100, so padding that they leave unmarked is meant


Layout = tuple[Tensor, Tensor, Tensor | None]  # `follows`, `position` and `targets`, as `TokenLayout` holds them


def lay_out(rows: Rows, labels: NextTokens | None) -> Layout:
    """Place the tokens, and ignore the targets that are padding or another document's.

    >>> ids = torch.tensor([[5, 0, 6, 7]])
    >>> _, position, targets = lay_out(Rows(ids, ids >= 0, end_id=0), NextTokens(ids.roll(-1), torch.tensor(False)))
    >>> position.tolist(), targets.tolist()
    ([[0, 1, 0, 1]], [[0, -100, 7, 5]])
    """
    follows, position = follows_and_position(*rows)
    if labels is None:
        return follows, position, None
    targets = torch.where(rows.token_mask, labels.targets, IGNORED)
    may_be_meant = follows[..., 1:] | (labels.marks_ignored & ~rows.token_mask[..., 1:])
    inside = targets[..., :-1]
    inside.masked_fill_((inside == rows.ids[..., 1:]) & ~may_be_meant, IGNORED)
    if rows.end_id is not None:  # the last target lies outside the ids, where it may be the next document's too
        targets.masked_fill_(rows.ids == rows.end_id, IGNORED)
    return follows, position, targets


def follows_and_position(
    ids: Tensor, token_mask: Tensor, restarts: Tensor | None, end_id: int | None
) -> tuple[Tensor, Tensor]:
    """Return `TokenLayout.follows` and `TokenLayout.position`. A document also starts after ``end_id``."""
    count = token_mask.cumsum(-1)
    follows = token_mask & pad(token_mask[..., :-1], (1, 0))
    if end_id is not None:
        after_end = pad((ids[..., :-1] == end_id) & token_mask[..., :-1], (1, 0))
        restarts = after_end if restarts is None else restarts | after_end
    if restarts is None:
        return follows, count - 1
    starts = token_mask & (restarts | (count == 1))
    return follows & ~starts, count - torch.where(starts, count, 0).cummax(-1).values
