"""What is read off a curve of loss against position: its power law, and the in-context score."""

import numpy as np

from lightning_hstats.records.base import Array
from lightning_hstats.records.loss import PowerLaw

_ALPHAS = (0.01, 4.0)  # below, the curve is a logarithm; above, a step after the first position
_LATEST_START = 8  # the exponent is set by the first positions
_LEAST_F = 8.0  # the F statistic against a flat curve; noise passes it about once in a thousand


class NoFit(ValueError):
    """The data fix no exponent. The message says why."""


def fit_power_law(positions: Array, loss: Array, counts: Array) -> PowerLaw:
    """Fit ``floor + scale * T ** -alpha`` by least squares, weighted by the counts.

    >>> t = np.arange(1, 257)
    >>> round(fit_power_law(t, 3.0 + 4.0 * t**-0.5, np.ones(256)).alpha, 4)
    0.5
    """
    if len(positions) < 5:
        raise NoFit("fewer than five positions have predictions")
    if positions[0] > _LATEST_START:
        raise NoFit(f"no prediction is made before position {positions[0]}")
    log_t, weights = np.log(positions.astype(float)), counts / counts.sum()
    mean = weights @ loss
    variance = weights @ (loss - mean) ** 2

    grid = np.geomspace(*_ALPHAS, 25)
    for _ in range(9):  # each round narrows the range eightfold
        powers = np.exp(-grid[:, None] * log_t)
        means = np.einsum("at,t->a", powers, weights)
        centred = powers - means[:, None]
        scales = np.einsum("at,t->a", centred, weights * (loss - mean)) / np.einsum("at,t->a", centred**2, weights)
        misfits = np.einsum("at,t->a", (loss - mean - scales[:, None] * centred) ** 2, weights)
        best = int(misfits.argmin())
        alpha = grid[best]
        grid = np.linspace(grid[max(best - 1, 0)], grid[min(best + 1, len(grid) - 1)], 17)
    scale, misfit, power = scales[best], misfits[best], powers[best]

    noise = misfit / (len(positions) - 3)
    if scale <= 0 or variance <= (1e-6 * mean) ** 2 or (variance - misfit) / 2 < _LEAST_F * noise:
        raise NoFit("the curve is flat or rising")
    slopes = np.stack([np.ones_like(power), power, -scale * log_t * power])
    errors = np.sqrt(np.abs(noise * np.diag(np.linalg.pinv((slopes * weights) @ slopes.T, rcond=1e-15))))
    if not _ALPHAS[0] * 1.001 < alpha < _ALPHAS[1] * 0.999 or errors[2] > alpha / 2:
        raise NoFit("the curve falls, but does not fix an exponent")
    return PowerLaw(
        floor=float(mean - scale * means[best]),
        scale=float(scale),
        alpha=float(alpha),
        floor_error=float(errors[0]),
        scale_error=float(errors[1]),
        alpha_error=float(errors[2]),
        r2=float(1 - misfit / variance),
    )


def in_context_score(positions: Array, loss: Array, counts: Array) -> tuple[float, tuple[int, int]] | None:
    """``L(500) - L(50)``, or the same at the largest such pair that fits, with the pair. None without predictions."""
    early = min(50, int(positions.max(initial=0)) // 10)
    near = [np.abs(positions - centre) <= early // 10 for centre in (early, 10 * early)]
    if not all(chosen.any() for chosen in near):
        return None
    first, second = (np.average(loss[chosen], weights=counts[chosen]) for chosen in near)
    return float(second - first), (early, 10 * early)
