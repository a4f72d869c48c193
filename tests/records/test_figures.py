"""A record brings its figures, and a user's record and signals are drawn like ours."""

import json
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.tab import logs, made_up
from lightning_hstats import Chart, HStats, Monitor, Scalars, SetupError, Signal, read_run
from lightning_hstats.figures import Axis, Figure, Guide, Heatmap, Line, Panel
from lightning_hstats.functional.power_law import in_context_score
from lightning_hstats.outputs import Outputs
from tests.dashboard.test_pages import contents, runs_in
from tests.outputs.events import values
from tests.support.models import Lit, token_batches
from tests.support.runs import fit, scalars


class Own(Monitor):
    def report(self, step):
        line = Line(range(3), torch.tensor([1.0, 2, step], requires_grad=True).bfloat16(), "<b>mine</b>")
        panels = [Panel([line, Guide(1.5, "limit", axis="y")], "block", Axis("size", log=True))]
        panels.append(Panel([Heatmap(torch.eye(2), "share")], Axis(names=["a", "b"])))
        yield Chart(step=step, tag="mine/chart", figure=Figure(panels, "Own figure"))
        yield Scalars(step=step, values={"mine/tensor": torch.tensor(0.5).bfloat16(), "mine/numpy": np.int8(step)})


@pytest.mark.slow
@pytest.mark.figures
def test_a_users_figure_is_stored_and_drawn_without_the_users_code(tmp_path):
    fit(tmp_path, Lit(), token_batches(4), HStats([Own(every_n_steps=2)]))
    assert (scalars(tmp_path)["mine/tensor"], scalars(tmp_path)["mine/numpy"]) == ({1: 0.5, 3: 0.5}, {1: 1, 3: 3})
    assert [step for step, _ in values(tmp_path, "image")["mine/chart"]] == [3]
    line, cells = contents("charts", runs_in(tmp_path), step="1")["Own figure"]["figure"]["data"]
    assert (line["y"].tolist(), cells["z"].tolist()) == ([1, 2, 1], [[1, 0], [0, 1]])
    assert read_run(tmp_path).charts[-1].figures()[0].data[0].y.tolist() == [1, 2, 3]

    subprocess.check_call([sys.executable, "-m", "lightning_hstats.cli", "report", "."], cwd=tmp_path)
    page = (tmp_path / "hstats_report.html").read_text().split('id="pages">')[1].split("</script>")[0]
    assert json.loads(page)["views"]["charts"]["cards"][0]["content"]["figure"]["data"]


def test_the_documented_chart_is_stored(tmp_path, pytestconfig):
    blocks = re.findall(
        r"```python\n(.*?)```", (pytestconfig.rootpath / "docs/custom-monitors.md").read_text(), re.DOTALL
    )
    exec(next(block for block in blocks if "class BlockWeights" in block), found := {})
    fit(tmp_path, module := Lit(), token_batches(2), HStats([found["BlockWeights"]()]))
    largest = torch.nn.utils.parameters_to_vector(module.model.blocks[2].parameters()).abs().max().item()
    assert read_run(tmp_path).charts[0].figure.panels[0].marks[0].y[2] == largest


@pytest.mark.figures
def test_any_declared_signal_is_drawn_also_a_periodic_one(tmp_path):
    signals, some = logs.signals(49), np.where(np.arange(50) % 10 == 9, -np.arange(50.0), np.nan)
    declared = (
        Signal("norm", per="block"),
        Signal("kurtosis", per="block"),
        Signal("tilt", scale="linear", label="tilt, degrees"),
    )
    per_layer, per_step = (
        signals.per_layer | {"kurtosis": np.full((50, 4), 3.0)},
        signals.per_step | {"tilt": some, "epoch": some},
    )
    outputs = Outputs(str(tmp_path), made_up.ORIGIN)
    outputs.emit([made_up.START, replace(signals, per_layer=per_layer, per_step=per_step, declared=declared)])
    outputs.close()

    assert set(values(tmp_path, "image")) == {"hstats_signal/kurtosis/by_step", "hstats_signal/tilt/by_step"}
    cards = contents("signals", runs_in(tmp_path))
    assert cards["Tilt, degrees"]["figure"]["data"][0]["y"].tolist() == [-9, -19, -29, -39, -49]
    overview = contents("overview", runs_in(tmp_path), signal="kurtosis")["Health"]
    assert all((card["figure"]["data"][0]["customdata"] == 3).all() for card in (cards["Kurtosis by block"], overview))


@pytest.mark.parametrize(
    ("choice", "message"), [({"layer": 2}, "no choice `layer`.*block"), ({"block": 4}, "cannot be 4.*0, 1, 2, 3")]
)
def test_figures_refuses_a_choice_that_it_does_not_know(choice, message):
    with pytest.raises(SetupError, match=message):
        made_up.jumps(count=20).figures(**choice)


def test_figures_takes_a_block():
    record = made_up.jumps(count=20)
    np.testing.assert_array_equal(record.figures(block=2)[0].data[0].x, record.distance["token"].cdf(2)[0])


@pytest.mark.parametrize(
    "make",
    [
        lambda: Scalars(step=0, values={"a": torch.zeros(2)}),
        lambda: Scalars(step=0, values={"a": "1"}),
        lambda: Line([1, 2], [1]),
        lambda: Heatmap([1, 2]),
        lambda: Chart(step=0, tag="a", figure=object()),
    ],
)
def test_what_cannot_be_stored_is_refused_where_it_is_made(make):
    with pytest.raises(SetupError):
        make()


@pytest.mark.parametrize("count", [1, 64])
def test_the_loss_curves_bars_cover_the_true_curve(count):
    random, positions = np.random.default_rng(0), np.arange(1, 513)
    measured = 3 + random.normal(0, 2.5, (count, 512)).mean(0)
    dots = replace(made_up.loss(length=512), loss=measured, counts=np.full_like(positions, count)).figures()[0].data[0]
    assert dots.error_y.array[0] == pytest.approx(2 * 2.5 / count**0.5, rel=0.15)
    assert np.mean(abs(dots.y - 3) < dots.error_y.array) > 0.85


def test_a_depth_that_changes_draws_everywhere(tmp_path):
    records = [logs.start()]
    for step, depth in ((49, 3), (99, 5), (149, 2)):
        records += [logs.signals(step, depth), made_up.jumps(step, depth, 20), made_up.jsd(step, depth, 6)]
    skipping = replace(logs.signals(199, 2), layers=((0, 0), (3, 0)))
    logs.write(tmp_path, [*records, skipping, made_up.jumps(199, 4, 0)])
    runs = runs_in(tmp_path)
    for view in ("signals", "jumps", "layers"):
        for step in ("49", "99", "199"):
            assert any(card["figure"] for card in contents(view, runs, step=step, block="4").values())
    cells = contents("overview", runs)["Health"]["figure"]["data"][0]["customdata"]
    assert np.isfinite(cells[:, ::50]).T.tolist() == [[1, 1, 1, 0, 0], [1] * 5, [1, 1, 0, 0, 0], [1, 0, 0, 1, 0]]


@pytest.mark.parametrize("record", [*logs.snapshots(49), made_up.jsd(layers=80, tokens=256), made_up.incident()])
def test_a_repr_fits_on_a_screen(record):
    assert repr(record).startswith(f"{type(record).__name__}(step=")
    assert len(repr(record)) < 900


def test_the_in_context_scores_error_is_its_spread_over_repeats():
    random, positions, counts = np.random.default_rng(0), np.arange(1, 513), np.full(512, 16)
    scores, errors = [], []
    for loss in 3 + random.normal(0, 2.5 / 4, (400, 512)):
        score, compared = in_context_score(positions, loss, counts)
        curve = replace(
            made_up.loss(length=512), loss=loss, counts=counts, in_context=score, in_context_positions=compared
        )
        scores.append(score)
        errors.append(curve.in_context_error)
    assert np.mean(errors) == pytest.approx(np.std(scores), rel=0.1)
