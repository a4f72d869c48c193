"""When figures are drawn, and from how much history."""

import threading
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.tab import made_up
from benchmarks.tab.made_up import ORIGIN, START
from lightning_hstats.outputs import Outputs, images
from lightning_hstats.outputs.gallery import SNAPSHOTS, extended
from lightning_hstats.records.views.catalogue import VIEWS
from tests.outputs.events import eventually, values


def test_an_alert_is_drawn_at_once_and_the_rest_at_the_end(tmp_path, drawn, monkeypatch):
    monkeypatch.setattr(images, "_SHORTEST_PAUSE", 3600)
    outputs = Outputs(str(tmp_path), ORIGIN)
    outputs.emit([START, made_up.jumps(49), made_up.jumps(99), made_up.incident(150)])
    eventually(lambda: values(tmp_path, "image"))
    assert [subject.tag for subject in drawn] == ["hstats_alerts/step_0000150_spike_norm"]
    outputs.close()
    assert [(subject.tag, subject.step) for subject in drawn[1:]] == [("hstats_jump/cdf", 99)]


def test_only_figures_whose_data_changed_are_drawn_again(tmp_path, drawn, monkeypatch):
    monkeypatch.setattr(images, "_SHORTEST_PAUSE", 0.01)
    outputs = Outputs(str(tmp_path), ORIGIN)
    outputs.emit([START, made_up.jumps(49)])
    eventually(lambda: drawn)
    outputs.emit([made_up.loss(99)])
    outputs.close()
    assert [subject.tag for subject in drawn] == ["hstats_jump/cdf", "hstats_loss/val/by_position"]


def test_records_are_written_while_a_figure_is_being_drawn(tmp_path, monkeypatch):
    drawing, done = threading.Event(), threading.Event()
    monkeypatch.setattr(images, "draw", lambda subject: drawing.set() or (done.wait() and None))
    outputs = Outputs(str(tmp_path), ORIGIN)
    outputs.emit([START, made_up.incident(150)])
    assert drawing.wait(120)
    outputs.emit([made_up.jumps(199)])
    eventually(lambda: values(tmp_path, "histo"))
    done.set()
    outputs.close()


def test_a_month_has_few_drawings_and_they_take_little_of_it():
    age, drawings = 600.0, 0
    while age < 30 * 86400:
        age += images.pause(0.7, age)
        drawings += 1
        assert drawings * 0.7 / age <= 0.002
    assert drawings < 100


def test_history_is_bounded_and_spread_over_the_run():
    history, snapshot = [], made_up.jsd(layers=2, tokens=2)
    for step in range(49, 50_000, 50):
        history = extended(history, replace(snapshot, step=step))
    steps = np.array([record.step for record in history])
    assert (len(steps), steps[0], steps[-1]) == (SNAPSHOTS, 49, 49_999)
    assert np.diff(steps).max() < 4 * 50_000 / SNAPSHOTS
    assert (steps < 5000).sum() > SNAPSHOTS / 4
    assert [record.jsd.size for record in history[-2:]] == [0, 4]


def test_grouping_a_long_curve_keeps_its_weighted_mean_and_first_positions():
    curve = replace(made_up.loss(length=100_000), counts=np.arange(100_000, 0, -1))
    grouped = VIEWS[type(curve)].slimmed(curve)
    assert len(grouped.positions) < 70
    assert grouped.loss[:7] == pytest.approx(curve.loss[:7])
    assert np.average(grouped.loss, weights=grouped.counts) == pytest.approx(
        np.average(curve.loss, weights=curve.counts)
    )
