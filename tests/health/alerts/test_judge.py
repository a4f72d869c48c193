"""The rules, on made-up signals."""

from dataclasses import replace

import numpy as np
import pytest

from lightning_hstats import Signal
from lightning_hstats.health.alerts.detector import Detector, Persisted
from lightning_hstats.health.alerts.judge import Judge
from lightning_hstats.health.signals.builtin import BUILT_IN
from lightning_hstats.records.alerts import Incident, Signals

LAYERED = ("norm", "jump", "norm_max", "jump_max", "first_norm")


def healthy(steps=600, seed=0):
    """Four blocks whose norms grow as the root of the step, with a warm-up and a falling loss."""
    random, at = np.random.default_rng(seed), np.arange(steps)
    size = np.sqrt(at + 1.0)[:, None] * [1, 2, 3, 4] * random.lognormal(0, 0.02, (steps, 1))
    per_layer = {
        name: size * (1 + i) * random.lognormal(0, 0.005 + 0.02 * i, size.shape) for i, name in enumerate(LAYERED)
    }
    per_step = {
        "loss": (2 + 20 / (at + 5) ** 0.5) * random.lognormal(0, 0.03, steps),
        "grad_norm": random.lognormal(0, 0.2, steps),
        "learning_rate": np.minimum(at + 1, 50) * 1e-5,
        "tokens": np.full(steps, 1024.0),
        "loss_scaled": np.zeros(steps),
    }
    ids = random.integers(1000, size=(steps, 3, 4))
    return Signals(step=steps - 1, steps=at, per_layer=per_layer, per_step=per_step, largest_ids=ids)


def scale(signals, when, factor, first_layer=0, names=LAYERED):
    for name in names:
        signals.per_layer[name][when, first_layer:] *= factor
    return signals


def cut(signals, span):
    parts = {part: {k: v[span] for k, v in getattr(signals, part).items()} for part in ("per_layer", "per_step")}
    return replace(signals, steps=signals.steps[span], largest_ids=signals.largest_ids[span], **parts)


def anomalies(judge, signals):
    return [anomaly for judged in judge.judge(signals) for anomaly in judged.raised]


def alerts(signals, **settings):
    return [(each.step, each.kind, each.signal, each.layer) for each in anomalies(Judge(**settings), signals)]


def news_of(signals, detector=None):
    detector = detector or Detector()
    detector.judge(signals)
    return detector.conclude()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_growth_and_noise_raise_nothing(seed):
    assert alerts(healthy(3000, seed)) == []


@pytest.mark.parametrize(("factor", "kind"), [(3, "spike"), (1.25, "spike"), (0.3, "drop"), (0, "drop")])
def test_one_alert_names_the_onset_and_the_first_block(factor, kind):
    assert alerts(scale(healthy(), slice(200, 203), factor, 2)) == [(200, kind, "norm", 2)]


@pytest.mark.parametrize(("loss_growth", "kinds"), [(-0.003, []), (0, ["drift"]), (0.0005, ["drift"])])
def test_norms_that_fall_early_are_drift_unless_the_loss_improves(loss_growth, kinds):
    signals, since = healthy(400), np.clip(np.arange(400) - 150, 0, 240)
    scale(signals, slice(None), 0.98 ** since[:, None])
    signals.per_step["loss"][:] = 3 * np.exp(loss_growth * since) * np.random.default_rng(0).lognormal(0, 0.03, 400)
    assert [kind for _, kind, *_ in alerts(signals)] == kinds


def test_a_small_change_in_one_block_alerts_only_if_it_lasts():
    assert alerts(scale(healthy(), slice(200, 202), 1.08, 2)) == []
    assert alerts(scale(healthy(), slice(200, None), 1.08, 2)) == [(200, "spike", "norm", 2)]


def test_only_gross_changes_alert_before_step_100():
    assert alerts(scale(healthy(), 99, 3)) == [(99, "spike", "norm", 0)]
    assert alerts(scale(healthy(), 60, 3)) == []


@pytest.mark.parametrize(("step", "factor"), [(3, 1000), (10, 100), (60, 1000), (60, 10), (30, 0.01)])
def test_a_gross_change_alerts_from_the_first_steps(step, factor):
    ((onset, _, signal, block),) = alerts(scale(healthy(), slice(step, None), factor, 2))
    assert (onset, signal, block) == (step, "norm", 2)


@pytest.mark.parametrize(("power", "expected"), [(1, []), (3, [(0, "drift", "norm", 0)])])
def test_norms_that_explode_smoothly_in_the_first_steps_alert(power, expected):
    assert alerts(scale(healthy(90), slice(None), np.arange(1, 91)[:, None] ** power)) == expected


@pytest.mark.parametrize("later", [123, 135, 190])
@pytest.mark.parametrize("block", [1, 2])
def test_a_worse_incident_during_another_raises_its_own_alert(later, block):
    signals = scale(scale(healthy(), slice(120, None), 2, 1), slice(later, None), 1000, block)
    assert alerts(signals) == [(120, "spike", "norm", 1), (later, "spike", "norm", block)]


def test_an_event_that_builds_up_is_one_alert():
    assert len(alerts(scale(healthy(), slice(200, None), np.minimum(np.arange(2, 402), 30)[:, None] ** 2))) == 1


def test_the_last_healthy_step_stays_before_an_open_incident():
    signals, judge = scale(healthy(), slice(200, None), 1.08, 2), Judge()
    states = []
    for span in (slice(202), slice(202, 230), slice(230, 400)):
        judge.judge(cut(signals, span))
        states.append((judge.incidents.last_healthy, bool(judge.incidents.kinds), judge.incidents.persists))
    assert states == [(201, False, False), (199, True, True), (399, False, False)]


def with_signal(signals, signal, values):
    part = "per_layer" if signal.per == "block" else "per_step"
    return replace(signals, declared=(signal, *BUILT_IN), **{part: getattr(signals, part) | {signal.name: values}})


@pytest.mark.slow
@pytest.mark.parametrize("period", [1, 10, 50])
@pytest.mark.parametrize(
    ("bad", "shift", "kinds"),
    [("high", 5, ["spike"]), ("high", -5, []), ("low", -5, ["drop"]), ("either", 5, ["spike"]), (None, 5, [])],
)
def test_a_declared_signal_that_shifts_alerts_once_in_its_bad_direction(period, bad, shift, kinds):
    values = np.random.default_rng(0).normal(0, 0.05, (2000, 4))
    values[1000:, 2:] += shift
    values[np.arange(2000) % period > 0] = np.nan
    signals = with_signal(healthy(2000), Signal("mine", per="block", bad=bad, scale="linear", least_change=1), values)
    assert alerts(signals) == [(1000, kind, "mine", 2) for kind in kinds]
    assert alerts(signals, ignore=["mine"]) == []


@pytest.mark.parametrize(("start", "end", "count"), [(10, 5000, 1), (10, 900, 0), (4000, 5000, 0)])
def test_a_limit_alerts_once_unless_the_run_began_beyond_it(start, end, count):
    values = np.geomspace(start, end, 600)
    found = alerts(with_signal(healthy(), Signal("mine", limit=1000), values))
    assert found == [((values <= 1000).sum(), "drift", "mine", None)] * count


def test_baselines_stay_with_their_signal_when_another_is_added():
    signals, judge = scale(healthy(), 205, 1.5, 2), Judge()
    judge.judge(cut(signals, slice(200)))
    state, judge = judge.state_dict(), Judge()
    judge.load_state_dict(state)
    more = with_signal(signals, Signal("mine", per="block"), np.full((600, 4), 1e6))
    assert [(f.step, f.signal, f.layer) for f in anomalies(judge, cut(more, slice(200, None)))] == [(205, "norm", 2)]


@pytest.mark.parametrize("share", [0.005, 0.1, 0.5])
@pytest.mark.parametrize("factor", [1, 300])
def test_a_skipped_block_raises_nothing_and_hides_nothing(share, factor):
    signals, skipped = healthy(), np.random.default_rng(1).random(600) < share
    scale(scale(signals, skipped, 0.5, 2), slice(300, None), factor, 2)
    depths = np.arange(4.0) - skipped[:, None] * np.array([0, np.nan, 1, 1])
    depths[~skipped] = np.arange(4)
    for values in signals.per_layer.values():
        values[skipped, 1] = np.nan
    assert alerts(replace(signals, depths=depths)) == [(300, "spike", "norm", 2)] * (factor > 1)


def test_a_loss_alone_can_spike():
    signals = healthy()
    signals.per_step["loss"][300] *= 2
    assert alerts(signals) == [(300, "spike", "loss", None)]


def test_an_incident_does_not_spoil_the_baseline():
    signals = scale(scale(healthy(), slice(200, 204), 1e4), 230, 2, 1)
    assert alerts(signals) == [(200, "spike", "norm", 0), (230, "spike", "norm", 1)]


def test_after_a_lasting_shift_the_baseline_settles_again():
    signals = scale(scale(healthy(), slice(200, None), 10, 1), 450, 2, 3)
    found = [each for each in news_of(signals) if isinstance(each, Incident | Persisted)]
    assert [type(each) for each in found] == [Incident, Persisted, Incident]
    assert [(each.alert.step, each.alert.layer) for each in found[::2]] == [(200, 1), (450, 3)]
    assert "still high at step 205" in found[0].alert.summary
    assert "back to normal at step 451" in found[2].alert.summary


@pytest.mark.parametrize("rate", [0.01, -0.01])
def test_exponential_change_is_one_drift_that_is_dated_back(rate):
    signals = scale(healthy(), slice(400, None), np.exp(rate * np.arange(200))[:, None])
    (anomaly,) = anomalies(Judge(), signals)
    assert anomaly.kind == "drift"
    assert 385 <= anomaly.step <= 425 < anomaly.raised_at <= 500


def test_a_loss_that_creeps_up_is_drift():
    signals = healthy(900)
    signals.per_step["loss"][500:] *= np.linspace(1, 2, 400)
    assert [found[1:] for found in alerts(signals)][:1] == [("drift", "loss", None)]


def test_a_long_warm_up_is_not_drift():
    signals = healthy(1000)
    signals.per_step["learning_rate"][:] = np.arange(1, 1001) * 1e-6
    assert alerts(scale(signals, slice(None), 1 + (np.arange(1000)[:, None] / 150) ** 2)) == []


def test_non_finite_values_alert_from_the_first_step_and_the_baseline_survives():
    signals = scale(scale(scale(healthy(), 0, np.inf, 3), slice(150, 155), np.inf, 1), 300, 2, 2)
    assert alerts(signals) == [(0, "non_finite", "norm", 3), (150, "non_finite", "norm", 1), (300, "spike", "norm", 2)]


def test_a_spike_that_ends_in_nan_raises_both():
    signals = scale(scale(healthy(), slice(200, 203), 50), slice(203, None), np.inf)
    assert [found[:2] for found in alerts(signals)] == [(200, "spike"), (203, "non_finite")]


@pytest.mark.parametrize(("scaled", "length", "count"), [(True, 12, 0), (False, 1, 1), (True, 60, 1)])
def test_a_loss_scalers_overflow_is_routine_unless_it_never_ends(scaled, length, count):
    signals = healthy()
    signals.per_step["loss_scaled"][:] = scaled
    signals.per_step["grad_norm"][200 : 200 + length] = np.inf
    assert [found[1:3] for found in alerts(signals)] == [("non_finite", "grad_norm")] * count


def loud(signals, when, token):
    signals.largest_ids[when, 0] = token
    return scale(signals, when, 100, names=("norm_max", "jump_max"))


def test_a_loud_token_alerts_only_if_it_is_new():
    signals = loud(healthy(), [250, 300, 340, 500], token=9)
    assert alerts(signals) == [(250, "spike", "norm_max", 0)]
    assert alerts(loud(signals, 20, token=9)) == []


@pytest.mark.parametrize(("token", "expected"), [(9, []), (10, [(300, "spike", "first_norm", 0)])])
def test_a_known_loud_token_may_come_first(token, expected):
    signals = scale(healthy(), slice(None), 0.1, names=["first_norm"])  # first tokens are no larger than the others
    scale(signals, 20, 20, names=["norm_max"]).largest_ids[20, 0] = 9
    signals.per_layer["first_norm"][300] = 20 * signals.per_layer["norm_max"][300]
    signals.largest_ids[300, 2] = token
    assert alerts(signals) == expected


def test_loud_tokens_that_recur_under_any_id_raise_nothing():
    when = np.arange(30, 600, 45)
    assert alerts(loud(healthy(), when, token=when[:, None])) == []


def test_a_short_last_batch_may_be_noisier():
    signals = healthy()
    signals.per_step["loss"][300] *= 1.8
    assert alerts(signals) == [(300, "spike", "loss", None)]
    signals.per_step["tokens"][300] /= 16
    assert alerts(signals) == []


def test_sensitivity_and_ignore():
    signals = scale(healthy(), 200, 1.5, 2)
    signals.per_step["loss"][200] *= 2
    assert alerts(signals, sensitivity=0.1) == alerts(signals, ignore=["spike"]) == []
    assert alerts(signals, ignore=LAYERED) == [(200, "spike", "loss", None)]
    assert alerts(scale(healthy(), 200, 1.13, 2), sensitivity=2)[0] == (200, "spike", "norm", 2)
