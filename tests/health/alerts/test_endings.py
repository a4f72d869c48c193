"""What an alert says, and how it ends, on made-up signals."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from lightning_hstats import Signal
from lightning_hstats.health.alerts.detector import Detector
from lightning_hstats.health.alerts.replay import replay
from lightning_hstats.monitors.stability import Stability
from lightning_hstats.records.alerts import Ending, Incident
from lightning_hstats.records.rewinds import as_ended
from tests.health.alerts.test_judge import cut, healthy, loud, news_of, scale, with_signal


def told(signals, **settings):
    return replay(Detector(**settings), [signals])


def with_weights(signals, onset, factor):
    """The weights are measured on every fifth step, as `Stability` does."""
    norms = np.ones((len(signals.steps), 4))
    norms[onset:, 2] *= factor
    norms[(signals.steps + 1) % 5 > 0] = np.nan
    return with_signal(signals, Signal("weight_norm", per="block", bad="either", least_change=1.2), norms)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("restarts", [False, True])
def test_alerts_do_not_depend_on_where_windows_end(seed, restarts):
    signals = scale(scale(loud(healthy(), [20, 130], 7), 150, 3), slice(250, None), 5, 2)
    signals = with_weights(scale(signals, slice(450, None), np.exp(np.arange(150) / 60)[:, None]), 250, 5)
    for part in (signals.per_layer, signals.per_step):
        part |= {name: values.astype(np.float32) for name, values in part.items()}
    cuts = np.random.default_rng(seed).choice(np.arange(1, 600), 40, replace=False)
    detector, news = Detector(), []
    for start, stop in pairwise(sorted({0, *cuts, 151 + seed, 251 + seed, 600})):
        if restarts:
            state, detector = detector.state_dict(), Detector()
            detector.load_state_dict(state)
        news += news_of(cut(signals, slice(start, stop)), detector)
    news += detector.finish()
    endings = [each for each in news if isinstance(each, Ending)]
    alerts = [as_ended(each.alert, endings, []) for each in news if isinstance(each, Incident)]
    whole = told(signals)
    assert [(each.cause, each.ended) for each in whole] == [("data", "passed"), ("weights", "lasted"), (None, "lasted")]
    assert alerts == whole


def test_only_urgent_alerts_do_not_wait():
    def told_at(signals, **settings):
        return [each.step for each in news_of(signals, Detector(**settings)) if isinstance(each, Incident)]

    assert told_at(scale(healthy(), 200, 3)) == [205]
    assert told_at(scale(healthy(), 200, 3), urgent=["spike"]) == told_at(scale(healthy(), 200, np.inf)) == [200]
    assert [alert.step for alert in told(scale(healthy(202), 200, 3))] == [200]


@pytest.mark.slow
@pytest.mark.parametrize("length", [1, 2, 7, 12, 60, 300])
@pytest.mark.parametrize("factor", [4, 0.25, np.inf])
def test_what_comes_back_has_passed_after_its_steps(length, factor):
    signals = healthy(1300)
    for values in signals.per_layer.values():
        values /= np.sqrt(signals.steps + 1.0)[:, None]
    alert = told(scale(signals, slice(200, 200 + length), factor, 2))[0]
    assert (alert.ended, alert.ended_after) == ("passed", length)
    assert "can continue" in alert.advice


def test_what_stays_has_lasted_and_what_has_just_begun_is_not_known():
    (lasting,) = told(scale(healthy(300), slice(200, None), 4, 2))
    (late,) = told(scale(healthy(202), slice(200, None), 4, 2))
    assert (lasting.ended, lasting.ended_after, late.ended, late.ended_after) == ("lasted", 100, None, None)


def test_a_spike_has_not_passed_while_its_cause_or_its_harm_is_there():
    assert told(with_weights(scale(healthy(), 200, 4, 2), 200, 3))[0].ended == "lasted"
    signals = healthy(260)
    signals.per_step["loss"][200:] *= np.where(np.arange(60) < 10, 4, 1.2)
    assert told(signals)[0].ended == "lasted"


@pytest.mark.parametrize(("until", "ended"), [(None, "data"), (240, "passed")])
def test_other_tokens_are_a_change_of_data_while_they_stay(until, ended):
    signals = healthy(400)
    signals.per_step["typical_token_id"] = np.random.default_rng(0).lognormal(5, 0.05, 400)
    signals.per_step["typical_token_id"][200:until] *= 2
    signals.per_step["loss"][200:until] *= 1.8
    (alert,) = told(signals)
    assert (alert.cause, alert.ended) == ("data", ended)


def test_a_summary_says_what_moved_which_way_and_for_how_long_and_no_more():
    signals = scale(healthy(), slice(200, 202), 0.5)
    signals.per_step["loss"][200:202] *= 0.5
    (easy,) = told(signals)
    assert easy.summary == "The typical norm of block 0 fell at step 200, and was back to normal at step 202."
    (lasting,) = told(scale(healthy(), slice(200, None), 0.5))
    assert lasting.summary == "The typical norm of block 0 fell at step 200, and was still low at step 205."
    assert (easy.cause, lasting.cause) == (None, None)


@pytest.mark.parametrize("steps", [100, 600])
@pytest.mark.parametrize(
    ("entropy", "loss", "causes"),
    [(0.03, 12, ["collapse"]), (0.03, 0.02, []), (2, 2.2, []), (1, 7, [])],
    ids=["collapse", "learnt by heart", "learning", "overfitting"],
)
def test_entropy_alerts_only_where_it_collapses(steps, entropy, loss, causes):
    signals = healthy(steps)
    probed = ((signals.steps + 1) % 50 == 0) | (signals.steps == 0)
    for name, end in (("output_entropy", entropy), ("probe_loss", loss)):
        signals.per_step[name] = np.where(probed, np.geomspace(6, end, steps), np.nan)
    declared = [signal for signal in Stability.signals if signal.name in signals.per_step]
    signals = replace(signals, declared=(*declared, *with_weights(signals, 0, 1).declared[1:]))
    assert [alert.cause for alert in told(signals)] == causes
