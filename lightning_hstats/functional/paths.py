"""The geometry of paths: states ``[tokens, points, width]``. A state that is not finite is left out of everything."""

import torch
from torch import Tensor
from torch.linalg import vector_norm

COMPONENTS = 6


def principal_components(states: Tensor) -> tuple[Tensor, Tensor]:
    """One PCA of all states: unit directions ``[components, width]``, and their shares of the variance.

    Only directions in which the states vary are returned, so there may be fewer than six, or none.

    >>> principal_components(torch.tensor([[[0.0, 1.0], [2.0, 1.0], [4.0, 1.0]]]))[1].tolist()
    [1.0]
    """
    rows = states.flatten(0, -2)
    rows = rows[rows.isfinite().all(1)].double()
    if len(rows) < 2:
        return rows[:0], rows.new_zeros(0)
    rounding = torch.finfo(torch.float32).eps ** 2 * vector_norm(rows) ** 2
    rows -= rows.mean(0)
    # The smaller Gram matrix has the same spectrum, and in float64 is as exact as an SVD at a fraction of its cost.
    wide = len(rows) < rows.shape[1]
    gram = rows @ rows.T if wide else rows.T @ rows
    variances, vectors = torch.linalg.eigh(gram)
    variances, vectors = variances.flip(0)[:COMPONENTS], vectors.T[-COMPONENTS:].flip(0)
    varies = variances > rounding
    directions = vectors[varies] @ rows if wide else vectors[varies]
    return directions / vector_norm(directions, dim=1, keepdim=True), variances[varies] / gram.trace()


def align(directions: Tensor, previous: Tensor | None = None) -> Tensor:
    """Choose the sign of each of ``[components, width]`` directions: that of its predecessor, if it has one.

    Otherwise its largest entry is made positive, so that the sign does not depend on the solver.
    """
    lean = directions.gather(1, directions.abs().argmax(1, keepdim=True))
    if previous is not None:
        shared = min(len(directions), len(previous))
        lean[:shared] = (directions[:shared] * previous[:shared].to(directions)).sum(1, keepdim=True)
    return torch.where(lean < 0, -directions, directions)


def project(states: Tensor, directions: Tensor) -> Tensor:
    """``[tokens, points, components]``, with each token's centre of mass at the origin."""
    projected = _finite(states) @ directions.double().T
    return projected - projected.nanmean(1, keepdim=True)


def distance_to_end(states: Tensor) -> Tensor:
    """``[tokens, points]``: how far each state is from its token's last."""
    states = _finite(states)
    distance: Tensor = vector_norm(states - states[:, -1:], dim=2)
    return distance


def last_move(states: Tensor) -> float:
    """The mean over tokens of ``‖z[R] − z[R−1]‖ / ‖z[R]‖``. NaN where no token has one.

    >>> last_move(torch.tensor([[[3.0, 3.0], [3.0, 4.0]]]))
    0.2
    """
    if states.shape[1] < 2:
        return torch.nan
    before, last = states[:, -2:].double().unbind(1)
    moves = vector_norm(last - before, dim=1) / vector_norm(last, dim=1)
    return float(moves[moves.isfinite()].mean())


def mean_cosine(states: Tensor) -> float:
    """The mean cosine between the last states of two different tokens. NaN without two that have a direction."""
    last = states[:, -1].double()
    units = last / vector_norm(last, dim=1, keepdim=True)
    units = units[units.isfinite().all(1)]
    count = len(units)
    return (float(units.sum(0).square().sum()) - count) / (count * (count - 1)) if count > 1 else torch.nan


def _finite(states: Tensor) -> Tensor:
    return states.double().where(states.isfinite().all(-1, keepdim=True), torch.nan)
