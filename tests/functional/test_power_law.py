import numpy as np
import pytest
import torch
from scipy.optimize import curve_fit

from lightning_hstats.functional.power_law import NoFit, fit_power_law, in_context_score
from lightning_hstats.metrics import LossByPosition

T = np.arange(1, 1025)
KAPLAN = [(4.0, 3.2, 0.47), (3.4, 4.0, 0.56), (2.9, 4.5, 0.56), (2.7, 4.9, 0.60), (2.4, 5.1, 0.61), (2.3, 5.4, 0.62)]


def law(t, floor, scale, alpha):
    return floor + scale * t**-alpha


@pytest.mark.parametrize("published", KAPLAN)
def test_the_published_curves_are_recovered(published):
    fit = fit_power_law(T, law(T, *published), np.ones(len(T)))
    np.testing.assert_allclose((fit.floor, fit.scale, fit.alpha, fit.r2), (*published, 1), rtol=1e-6)


@pytest.mark.parametrize("seed", range(12))
def test_values_and_errors_are_those_of_weighted_least_squares(seed):
    rng = np.random.default_rng(seed)
    true, t = (rng.uniform(1, 5), rng.uniform(2, 6), rng.uniform(0.2, 1.2)), T[: rng.integers(30, 1024)]
    counts = rng.integers(20, 200, len(t))
    loss = law(t, *true) + rng.normal(size=len(t)) / np.sqrt(counts)
    values, covariance = curve_fit(law, t, loss, p0=true, sigma=counts**-0.5, xtol=1e-12, ftol=1e-12)
    fit = fit_power_law(t, loss, counts)
    np.testing.assert_allclose((fit.floor, fit.scale, fit.alpha), values, rtol=1e-5)
    np.testing.assert_allclose((fit.floor_error, fit.scale_error, fit.alpha_error), np.diag(covariance) ** 0.5, 1e-3)
    total = np.sum(counts * (loss - np.average(loss, weights=counts)) ** 2)
    assert fit.r2 == pytest.approx(1 - np.sum(counts * (loss - law(t, *values)) ** 2) / total)


@pytest.mark.parametrize(
    ("positions", "loss", "reason"),
    [
        (T, np.full(1024, 4.1), "flat or rising"),
        (T, np.zeros(1024), "flat or rising"),
        (T, law(T, 4, -1, 0.5), "flat or rising"),
        (T, 9 - 0.5 * np.log(T), "does not determine an exponent"),
        (T[40:], law(T[40:], 3, 4, 0.5), "before position 41"),
        (T[:3], law(T[:3], 3, 4, 0.5), "fewer than five"),
        (T[:0], np.zeros(0), "fewer than five"),
    ],
)
def test_a_curve_that_fixes_no_exponent_says_why(positions, loss, reason):
    with pytest.raises(NoFit, match=reason):
        fit_power_law(positions, loss, np.ones(len(positions)))


def test_noise_around_a_flat_curve_gets_no_exponent():
    for seed in range(100):
        with pytest.raises(NoFit):
            fit_power_law(T[:128], np.random.default_rng(seed).normal(4, 0.1, 128), np.ones(128))


@pytest.mark.parametrize(("length", "pair"), [(1024, (50, 500)), (128, (12, 120)), (10, (1, 10))])
def test_the_in_context_score_keeps_its_ratio_in_short_contexts(length, pair):
    score, used = in_context_score(T[:length], -0.01 * T[:length], np.ones(length))
    assert used == pair
    assert score == pytest.approx(-0.01 * (pair[1] - pair[0]))


def test_there_is_no_in_context_score_without_both_positions():
    assert in_context_score(T[:9], np.ones(9), np.ones(9)) is None
    assert in_context_score(T[99:], np.ones(925), np.ones(925)) is None


def documents(random, count, length=64):
    """Return the losses of documents that differ in their level and in how much they gain from context."""
    level, gain = random.normal(3, 0.7, (count, 1)), random.normal(4, 1.5, (count, 1))
    return torch.tensor(law(T[:length], level, gain, 0.5) + random.normal(0, 0.5, (count, length)))


def curve_of(*batches):
    metric = LossByPosition()
    for losses in batches:
        targets, position = (losses.abs() * 1e4).long(), torch.arange(losses.shape[1]).expand_as(losses)
        metric.add(losses, losses * 0, targets, position, length=losses.shape[1])
    return metric.curve(0, "val")


def test_the_errors_are_the_spread_over_other_samples_of_documents():
    random = np.random.default_rng(0)
    curves = [curve_of(documents(random, 100)) for _ in range(200)]
    values = [(c.fit.floor, c.fit.scale, c.fit.alpha, c.mean, c.loss[0], c.loss[31:63].mean()) for c in curves]
    errors = [
        (
            c.fit.floor_error,
            c.fit.scale_error,
            c.fit.alpha_error,
            c.mean_error,
            c.errors.bands[0],
            c.errors.doublings[5],
        )
        for c in curves
    ]
    np.testing.assert_allclose(np.mean(errors, 0), np.std(values, 0), rtol=0.15)


def test_the_errors_do_not_depend_on_how_documents_are_batched():
    losses = documents(np.random.default_rng(0), 40)
    whole, dealt = curve_of(losses), curve_of(losses[1::2], losses[::2].flip(0))
    assert vars(dealt.fit) == pytest.approx(vars(whole.fit))
    np.testing.assert_allclose(dealt.errors.bands, whole.errors.bands, rtol=1e-6)


def test_few_documents_give_the_errors_of_independent_predictions():
    curve = curve_of(documents(np.random.default_rng(0), 4))
    assert (curve.errors, curve.fit) == (None, fit_power_law(curve.positions, curve.loss, curve.counts))
