"""When figures are drawn, and from how much history."""

import threading
from dataclasses import replace

import numpy as np
import pytest

from lightning_hstats.outputs import Outputs, stills
from lightning_hstats.outputs.gallery import SNAPSHOTS, Gallery
from tests.outputs import made_up
from tests.outputs.events import eventually, values
from tests.outputs.made_up import ORIGIN, START


def test_an_alert_is_drawn_at_once_and_the_rest_at_the_end(tmp_path, drawn, monkeypatch):
    monkeypatch.setattr(stills, "_SHORTEST_PAUSE", 3600)
    outputs = Outputs(str(tmp_path), ORIGIN)
    outputs.emit([START, made_up.jumps(49), made_up.jumps(99), made_up.incident(150)])
    eventually(lambda: values(tmp_path, "image"))
    assert [subject.figure for subject in drawn] == ["alert_signals"]
    outputs.close()
    assert [(subject.figure, subject.step) for subject in drawn[1:]] == [("jump_cdf", 99)]


def test_only_figures_whose_data_changed_are_drawn_again(tmp_path, drawn, monkeypatch):
    monkeypatch.setattr(stills, "_SHORTEST_PAUSE", 0.01)
    outputs = Outputs(str(tmp_path), ORIGIN)
    outputs.emit([START, made_up.jumps(49)])
    eventually(lambda: drawn)
    outputs.emit([made_up.loss(99)])
    outputs.close()
    assert [subject.figure for subject in drawn] == ["jump_cdf", "loss_by_position"]


def test_records_are_written_while_a_figure_is_being_drawn(tmp_path, monkeypatch):
    drawing, done = threading.Event(), threading.Event()
    monkeypatch.setattr(stills, "draw", lambda subject: drawing.set() or (done.wait() and None))
    outputs = Outputs(str(tmp_path), ORIGIN)
    outputs.emit([START, made_up.incident(150)])
    assert drawing.wait(120)
    outputs.emit([made_up.jumps(199)])
    eventually(lambda: values(tmp_path, "histo"))
    done.set()
    outputs.close()


def test_a_month_has_few_drawings_and_they_take_little_of_it():
    age, drawings = 60.0, 0
    while age < 30 * 86400:
        age += stills.pause(0.7, age)
        drawings += 1
        assert drawings * 0.7 / age <= 0.005
    assert drawings < 100


def test_history_is_bounded_and_spread_over_each_figures_axis():
    gallery, curve, snapshot = Gallery(), made_up.loss(length=8), made_up.jsd(layers=2, tokens=2)
    for step in range(49, 50_000, 50):
        curves = gallery.add(replace(curve, step=step))[-1].data
        snapshots = gallery.add(replace(snapshot, step=step))[-1].data
    log_spaced, even = (np.array([record.step for record in history]) for history in (curves, snapshots))
    for steps in (log_spaced, even):
        assert (len(steps), steps[0], steps[-1]) == (SNAPSHOTS, 49, 49_999)
    assert np.diff(even).max() < 3 * 50_000 / SNAPSHOTS
    assert (log_spaced < 5000).sum() > SNAPSHOTS / 3


def test_grouping_a_long_curve_keeps_its_weighted_mean_and_first_positions():
    curve = replace(made_up.loss(length=100_000), counts=np.arange(100_000, 0, -1))
    [grouped] = Gallery().add(curve)[0].data
    assert len(grouped.positions) < 70
    assert grouped.loss[:7] == pytest.approx(curve.loss[:7])
    assert np.average(grouped.loss, weights=grouped.counts) == pytest.approx(
        np.average(curve.loss, weights=curve.counts)
    )
