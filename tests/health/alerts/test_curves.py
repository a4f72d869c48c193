"""`replay` on a table, with made-up curves that are shaped like those of large runs."""

import numpy as np
import pandas as pd
import pytest

from lightning_hstats import SetupError, SpikeAlerts

STEPS = np.arange(1, 1501)


def curve(noise=0.009, seed=0):
    return (2.5 + 25 / (STEPS + 10) ** 0.6) * np.random.default_rng(seed).lognormal(0, noise, len(STEPS))


def raised(table, **settings):
    return [alert.raised_at for alert in SpikeAlerts(**settings).replay(table)]


SHAPES = {
    "a jump that never heals": np.where(STEPS >= 1000, 1.1, 1),
    "a peak over ten steps": np.interp(STEPS, [1000, 1010, 1035], [1, 1.35, 1]),
    "a collapse that heals slowly": np.where(STEPS >= 1000, 1 + 3 * np.exp((1000 - STEPS).clip(max=0) / 150), 1),
}


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("log", ["whole", "every tenth step", "gaps"])
def test_a_lasting_rise_is_raised_within_25_steps_as_one_or_two_alerts(shape, log):
    table = pd.DataFrame({"step": STEPS, "loss": curve() * SHAPES[shape]})
    if log == "gaps":
        table.loc[np.random.default_rng(1).random(len(table)) < 0.3, "loss"] = np.nan
    steps = raised(table[table.step % 10 == 0] if log == "every tenth step" else table)
    assert 1 <= len(steps) <= 2
    assert 1000 <= steps[0] <= 1025


@pytest.mark.parametrize(("noise", "count"), [(0.002, 1), (0.03, 0)])
def test_the_limit_follows_the_runs_own_noise(noise, count):
    assert len(raised({"step": STEPS, "loss": curve(noise) * np.where(STEPS >= 1200, 1.035, 1)})) == count


@pytest.mark.parametrize(("noise", "factor"), [(0.009, 1.3), (0.07, 1.8)])
@pytest.mark.parametrize("every", [1, 10])
def test_single_hard_batches_raise_nothing(noise, factor, every):
    loss = curve(noise)
    loss[[399, 899, 1299]] = curve(0)[[399, 899, 1299]] * factor
    assert raised({"step": STEPS[every - 1 :: every], "loss": loss[every - 1 :: every]}) == []


def test_a_slight_rise_that_becomes_a_large_one_is_told_again():
    loss = curve(0.004) * np.interp(STEPS, [999, 1000, 1030, 1040], [1, 1.05, 1.05, 1.4])
    slight, large = SpikeAlerts().replay({"step": STEPS, "loss": loss})
    assert slight.value / slight.baseline < 1.06 < 1.14 < large.value / large.baseline


def test_a_lasting_rise_of_the_gradient_norm_alerts_and_a_jump_of_the_rate_explains_it():
    norms = np.random.default_rng(0).lognormal(0, 0.1, len(STEPS)) * np.where(abs(STEPS - 1005) <= 5, 6, 1)
    table = {"step": STEPS, "loss": curve(), "grad_norm": norms}
    assert [(a.step, a.signal, a.cause) for a in SpikeAlerts().replay(table)] == [(1000, "grad_norm", None)]
    assert SpikeAlerts().replay(table | {"lr": np.where(STEPS >= 999, 1e-2, 1e-3)})[0].cause == "learning_rate"


def test_a_table_as_loggers_write_it_gives_the_alerts_of_a_clean_one():
    clean = pd.DataFrame({"step": STEPS, "loss": curve() * SHAPES["a jump that never heals"]})
    other_rows = pd.DataFrame({"step": STEPS[::7], "val_loss": 1.0})
    tables = [
        pd.concat([clean, other_rows]).sample(frac=1, random_state=0),
        pd.concat([clean, other_rows]).convert_dtypes(),
        clean.set_index("step"),
        {"step": [*map(str, STEPS), "7"], "loss": [*map(str, clean.loss), ""], "grad_norm": [None] * 1501},
    ]
    assert [raised(table) for table in tables] == [raised(clean)] * 4


def test_an_infinite_loss_is_non_finite():
    (alert,) = SpikeAlerts().replay({"step": [0, 1, 2], "loss": [3.0, None, np.inf]})
    assert (alert.step, alert.kind) == (2, "non_finite")


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("run.csv", "got a str"),
        ({"step": [1], "train_loss": [1.0]}, "needs a column `loss`, and found.*train_loss"),
        ({"step": [1, 2], "loss": [1.0]}, "has 1 values"),
        ({"step": [0.5], "loss": [1.0]}, "whole numbers"),
        ({"step": [1], "loss": ["high"]}, "`loss` must be a sequence of numbers"),
        ({"step": [], "loss": []}, "holds no number"),
    ],
)
def test_a_table_that_cannot_be_read_is_refused_with_the_cause(table, message):
    with pytest.raises(SetupError, match=message):
        SpikeAlerts().replay(table)


def log_history(broken_from=None):
    """As a Hugging Face Trainer logs every tenth step. It leaves a NaN out of its mean, and so logs a loss of 0."""
    rows = []
    for step, loss in zip(STEPS[9::10].tolist(), curve()[9::10], strict=True):
        is_broken = broken_from is not None and step >= broken_from
        values = {"loss": 0.0, "grad_norm": np.nan} if is_broken else {"loss": loss, "grad_norm": 1.0}
        rows.append({**values, "learning_rate": 1e-3, "epoch": step / 500, "step": step})
        if step % 500 == 0:
            rows.append({"eval_loss": loss, "step": step})
    return [*rows, {"train_loss": 3.0, "train_runtime": 9.0, "step": 1500}]


@pytest.mark.parametrize("form", [list, pd.DataFrame])
def test_a_hugging_face_log_is_taken_as_it_is(form):
    assert raised(form(log_history())) == []
    (alert,) = SpikeAlerts().replay(form(log_history(broken_from=1000)))
    assert (alert.step, alert.kind, alert.ended) == (1000, "non_finite", "lasted")
    assert not {"checkpoint", "Watch"} & set(str(alert).split())


def test_a_loss_scalers_overflow_in_a_log_raises_nothing():
    rows = log_history()
    rows[0]["grad_norm"], rows[70]["grad_norm"] = np.nan, np.inf
    assert raised(rows) == raised(pd.DataFrame(rows)) == []


@pytest.mark.slow
@pytest.mark.parametrize("gaps", [0, 0.3])
@pytest.mark.parametrize("every", [1, 10])
def test_a_log_that_ends_in_nan_where_a_loss_was_due_is_not_finite(gaps, every):
    loss = np.where(np.random.default_rng(1).random(len(STEPS)) < gaps, np.nan, curve())
    loss[STEPS % every > 0], loss[1399] = np.nan, curve()[1399]
    assert raised({"step": STEPS, "loss": loss}) == []
    loss[1400:] = np.nan
    (alert,) = SpikeAlerts().replay(pd.DataFrame({"step": STEPS, "loss": loss}))
    assert (alert.step, alert.kind) == (1400 + every, "non_finite")


def test_a_last_row_without_a_loss_is_only_missing():
    assert raised({"step": [*STEPS, 1501], "loss": [*curve(), None], "val_loss": [None] * 1500 + [2.0]}) == []
