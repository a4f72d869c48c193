"""What is read off a curve of loss against position: its power law, its errors, and the in-context score."""

import numpy as np

from lightning_hstats.records.base import Array
from lightning_hstats.records.loss import BANDS_PER_DOUBLING, DocumentErrors, PowerLaw, band_of

_ALPHAS = (0.01, 4.0)  # below, the curve is a logarithm; above, a step after the first position
_LATEST_START = 8  # the exponent is set by the first positions
_LEAST_GROUPS = 6  # of documents, for their differences to give an error
_LEAST_F = 8.0  # the F statistic against a flat curve; noise passes it about once in a thousand


class NoFit(ValueError):
    """The data fix no exponent. The message says why."""


def fit_power_law(positions: Array, loss: Array, counts: Array, groups: Array | None = None) -> PowerLaw:
    """Fit ``floor + scale * T ** -alpha`` by least squares, weighted by the counts.

    The errors come from the differences between the ``groups`` of documents, as in `document_errors`. With too few
    of those, they come from the misfit, as if all predictions were independent.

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
    floor, curvature = mean - scale * means[best], (slopes * weights) @ slopes.T
    if groups is None or not _has_enough(groups[..., 0].sum(0)):
        errors = np.sqrt(np.abs(noise * np.diag(np.linalg.pinv(curvature, rcond=1e-15))))
    else:
        fitted = floor + scale * power
        # A real curve is no exact power law, so the second derivatives count too.
        bend = weights * (loss - fitted) * log_t * power
        curvature[1:, 1:] += [[0, bend.sum()], [bend.sum(), -scale * bend @ log_t]]
        pulls = _pulls(slopes, fitted, positions, counts, groups)
        errors = _spread(np.linalg.pinv(curvature, rcond=1e-15) @ pulls / counts.sum())
    if not _ALPHAS[0] * 1.001 < alpha < _ALPHAS[1] * 0.999 or errors[2] > alpha / 2:
        raise NoFit("the curve falls, but does not determine an exponent")
    return PowerLaw(
        floor=float(floor),
        scale=float(scale),
        alpha=float(alpha),
        floor_error=float(errors[0]),
        scale_error=float(errors[1]),
        alpha_error=float(errors[2]),
        r2=float(1 - misfit / variance),
    )


def document_errors(positions: Array, groups: Array) -> DocumentErrors | None:
    """Return the standard errors that resampling whole documents would give, or None if there are too few.

    Args:
        groups: ``[bands, groups, 2]``: the number and the sum of the losses, by `band_of` and group of documents.
    """
    if not _has_enough(groups[..., 0].sum(0)):
        return None
    bands = np.unique(band_of(positions))
    doublings = bands // BANDS_PER_DOUBLING
    counts, sums = groups.sum(0).T
    return DocumentErrors(
        terms=((sums - counts * sums.sum() / counts.sum()) / counts.sum()).astype(np.float32),
        mean=_mean_error(groups.sum(0)),
        bands=np.array([_mean_error(groups[band]) for band in bands], np.float32),
        doublings=np.array(
            [_mean_error(groups[bands[doublings == each]].sum(0)) for each in np.unique(doublings)], np.float32
        ),
    )


def _has_enough(counts: Array) -> bool:
    return bool(np.count_nonzero(counts) >= _LEAST_GROUPS)


def _mean_error(totals: Array) -> float:
    """Return the standard error of a mean loss, from the ``[groups, 2]`` number and sum of its terms."""
    counts, sums = totals[totals[:, 0] > 0].T
    if not _has_enough(counts):
        return np.nan
    return float(_spread((sums - counts * sums.sum() / counts.sum()) / counts.sum()))


def _pulls(slopes: Array, fitted: Array, positions: Array, counts: Array, groups: Array) -> Array:
    """Return ``[3, groups]``: the residuals of each group that has any, times the fit's slope in each parameter."""
    bands, of_position = np.unique(band_of(positions), return_inverse=True)
    sums = np.stack([np.bincount(of_position, counts * values) for values in (fitted, *slopes)])
    band_fitted, *band_slopes = sums / np.bincount(of_position, counts)
    used = groups[bands][:, groups[..., 0].any(0)]
    pulls: Array = np.stack(band_slopes) @ (used[..., 1] - used[..., 0] * band_fitted[:, None])
    return pulls


def _spread(terms: Array) -> Array:
    """Return the standard error of a sum of independent terms, which lie along the last dimension."""
    errors: Array = np.sqrt(terms.shape[-1] * terms.var(-1, ddof=1))
    return errors


def in_context_score(positions: Array, loss: Array, counts: Array) -> tuple[float, tuple[int, int]] | None:
    """``L(500) - L(50)``, or the same at the largest such pair that fits, with the pair. None without predictions."""
    early = min(50, int(positions.max(initial=0)) // 10)
    near = [np.abs(positions - centre) <= early // 10 for centre in (early, 10 * early)]
    if not all(chosen.any() for chosen in near):
        return None
    first, second = (np.average(loss[chosen], weights=counts[chosen]) for chosen in near)
    return float(second - first), (early, 10 * early)
