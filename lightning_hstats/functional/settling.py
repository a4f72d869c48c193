"""What a decoder's history ``[prompts, steps, length]`` says about its answers. Steps count from 1; 0 is "never"."""

import torch
from torch import Tensor


def changed(predictions: Tensor) -> Tensor:
    """Where a prediction differs from that of the step before. A negative id is no prediction, and so no change."""
    before = torch.cat([predictions[:, :1], predictions[:, :-1]], 1)
    return (predictions != before) & (predictions >= 0) & (before >= 0)


def right(predictions: Tensor, answers: Tensor) -> Tensor:
    """``[prompts, steps]``: the whole answer is predicted. ``answers [prompts, length]`` is negative outside it."""
    return ((predictions == answers[:, None]) | (answers[:, None] < 0)).all(2)


def first_step(holds: Tensor) -> Tensor:
    """``[prompts]``: the first step at which ``holds [prompts, steps]`` is true.

    >>> first_step(torch.tensor([[False, True, False, True], [False] * 4])).tolist()
    [2, 0]
    """
    return (holds.int().argmax(1) + 1) * holds.any(1)


def settling_step(holds: Tensor) -> Tensor:
    """``[prompts]``: the first step from which ``holds [prompts, steps]`` stays true.

    >>> settling_step(torch.tensor([[False, True, False, True], [True, True, True, False]])).tolist()
    [4, 0]
    """
    failures_to_come = (~holds).flip(1).cumsum(1).flip(1)
    return first_step(failures_to_come == 0)


def commit_step(committed: Tensor, answers: Tensor) -> Tensor:
    """``[prompts]``: the last step that commits a token of the answer, if all of them are committed.

    >>> commit_step(torch.tensor([[[1, 0], [0, 1]], [[1, 0], [0, 0]]]).bool(), torch.ones(2, 2)).tolist()
    [2, 0]
    """
    touches = (committed & (answers[:, None] >= 0)).any(2)
    whole = (committed.any(1) | (answers < 0)).all(1)
    return (touches * torch.arange(1, touches.shape[1] + 1, device=touches.device)).amax(1) * whole
