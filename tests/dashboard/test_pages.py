"""The pages' data, the report's command, and what loading the plugin imports."""

import json
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.tab import logs, made_up
from lightning_hstats import Signal, cli
from lightning_hstats.dashboard import pages
from lightning_hstats.dashboard.runs import Logs
from lightning_hstats.figures.interactive import to_json


def runs_in(directory):
    found = Logs({str(directory): ""})
    found.refresh()
    return found.runs


def contents(view, runs, **query):
    page = pages.page(view, runs, query)
    assert "could not be drawn" not in to_json(page)
    return {card["title"]: card["content"] for card in page["cards"]}


@pytest.mark.parametrize("factor", [1.0, 0.0, np.nan])
@pytest.mark.parametrize("view", ["overview", "signals", "jumps", "loss", "layers", "trajectories", "decoding"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_every_view_draws_odd_values_and_odd_text(tmp_path, view, factor):
    logs.write(
        tmp_path, [logs.start(), *logs.snapshots(49, made_up.ODD_WORDS, factor), made_up.incident(factor=np.inf)]
    )
    assert any(content.get("figure") for content in contents(view, runs_in(tmp_path)).values())


def test_runs_are_overlaid_in_their_own_colours_with_their_own_values(tmp_path):
    for name, factor in (("small", 1.0), ("large", 0.8)):
        logs.write(tmp_path / name, [logs.start(), *logs.snapshots(49), *logs.snapshots(99, factor=factor)], name)
    runs = runs_in(tmp_path)
    labels = [run.label for run in runs]
    cdfs = contents("jumps", runs, step="49", block="1")["Distance ‖b − a‖"]["figure"]["data"]
    curves = contents("loss", runs)["Loss by position (val)"]["figure"]["data"]
    for traces in (cdfs, curves):
        assert {(t["name"].split(":")[0], t["line"]["color"]) for t in traces if ":" in t["name"]} == {
            (r.label, r.colour) for r in runs
        }
    assert runs[0].colour != runs[1].colour
    np.testing.assert_array_equal(cdfs[0]["x"], made_up.jumps(49, count=200).distance["token"].cdf(1)[0])
    large = next(trace for trace in curves if trace["line"]["color"] == runs[labels.index("large")].colour)
    np.testing.assert_allclose(large["y"][:7], made_up.loss(99, length=32, factor=0.8).loss[:7])


def test_a_long_run_loses_no_alert_and_no_spike(tmp_path):
    windows = [logs.signals(step) for step in range(49, 5000, 50)]
    windows[31].per_layer["norm"][7, 2] = 12345
    logs.write(tmp_path, [logs.start(), *windows, *(made_up.incident(step, steps=12) for step in range(100, 4600, 15))])
    health = contents("overview", runs_in(tmp_path))["Health"]
    heatmap, markers, _ = health["figure"]["data"]
    assert len(health["alerts"]) == len(markers["x"]) == 300
    assert np.nanmax(heatmap["customdata"][2]) == 12345


def test_the_report_gives_a_verdict_and_json(tmp_path, capsys):
    logs.write(
        tmp_path / "bad", [logs.start(), *logs.snapshots(199), made_up.incident(factor=np.inf, value=np.inf)], "a"
    )
    logs.write(tmp_path / "good\x1b[2J", [logs.start(time=2.0), logs.signals(49), *logs.snapshots(99)], "b")
    assert cli.main(["report", str(tmp_path), "-o", str(tmp_path / "out.html")]) == 0
    printed = capsys.readouterr().out
    for part in (
        "bad: Spike at step 150, with no recovery so far: the typical norm of block 2 had a spike.",
        r"good\x1b[2J: No alerts.",
        "val loss: 3 nats (step 199)",
        "ratio: 0.2",
    ):
        assert part in printed
    assert cli.main(["report", str(tmp_path), "--json"]) == 0
    bad, good = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)["runs"]
    assert (bad["status"], good["status"], bad["alerts"][0]["step"]) == ("alerts", "healthy", 150)
    assert (good["loss"]["val"]["fit"]["alpha"], good["deep_thinking_ratio"]) == (0.47, 0.2)


def test_a_run_is_not_called_healthy_where_that_is_not_known(tmp_path, capsys):
    logs.write(tmp_path / "short", [logs.start(), logs.signals(49)], "a")
    logs.write(tmp_path / "damaged", [logs.start(time=2.0), logs.signals(49), logs.signals(99)], "b")
    logs.write(tmp_path / "damaged", [made_up.incident(90)], "b", spoil=logs.as_version_99)
    assert cli.main(["report", str(tmp_path), "--json"]) == 0
    assert [run["status"] for run in json.loads(capsys.readouterr().out)["runs"]] == ["warming_up", "incomplete"]


def test_a_ticked_run_that_is_not_drawn_is_named(tmp_path):
    logs.write(tmp_path / "early", [logs.start(), *logs.snapshots(49), made_up.loss(49, split="train")], "a")
    logs.write(
        tmp_path / "late", [logs.start(time=2.0), made_up.jumps(199, count=9), made_up.loss(9, split="train")], "b"
    )
    runs = runs_in(tmp_path)
    page = pages.page("jumps", runs, {"step": "49"})
    assert page["notices"] == ["late: not shown, since there is no snapshot up to step 49."]
    assert not any("late" in trace["name"] for trace in page["cards"][0]["content"]["figure"]["data"])
    assert pages.page("loss", runs, {})["cards"][0]["title"] == "Loss by position (train)"
    assert pages.page("loss", runs, {"split": "val"})["notices"] == [
        "late: not shown, since there is no “val”, only train."
    ]
    assert pages.page("layers", runs, {})["notices"] == ["late: not shown, since nothing was logged for this view."]


def test_the_answer_can_be_read_off_each_picture(tmp_path):
    wrong = replace(made_up.decoding(prompts=2), settled=np.array([6, 0]), answers=("four", "five"))
    words = made_up.jsd(layers=6, tokens=2, words=("the", " the"))
    logs.write(tmp_path, [logs.start(), wrong, words, made_up.paths(), made_up.loss(fitted=False)])
    runs = runs_in(tmp_path)

    tokens = contents("layers", runs)["JSD by token and block"]["figure"]
    assert tokens["layout"]["xaxis"]["ticktext"] == ["the", "␣the"]
    assert sorted(y for trace in tokens["data"][1:] for y in trace["y"]) == sorted(words.depth - 1)
    assert not {"fails", "depth "} & set(re.findall("fails|depth ", to_json(tokens)))
    assert "no fit: flat" in contents("loss", runs)["Loss by position (val)"]["note"]
    committed = wrong.committed[0, :, 8:11].argmax(0).max() + 1
    right = f"expected “four”; ✓ right: known from decoding step 6; committed at {committed} of 16"
    assert right in contents("decoding", runs)["Decoding trace"]["subtitle"]
    assert "expected “five”; ✗ wrong" in contents("decoding", runs, prompt="1")["Decoding trace"]["subtitle"]
    paths = contents("trajectories", runs, part="4")
    assert len(paths["Paths along recurrence"]["figure"]["data"][0]["x"]) == 6
    cells = paths["Distance to the last state"]["figure"]["data"][0]["z"]
    np.testing.assert_allclose(cells[:, :-1], np.log10(made_up.paths().distance[:, :-1]), atol=1e-6)
    assert "last step divided by" in paths["Last move"]["note"]


def test_a_directory_without_runs_gets_a_message(tmp_path, capsys):
    assert cli.main(["report", str(tmp_path)]) == 1
    assert "No HStats runs" in capsys.readouterr().err


def test_loading_the_plugin_imports_nothing_heavy():
    code = "import sys, lightning_hstats.dashboard.plugin; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "lightning", "plotly", "matplotlib"} & set(loaded)


def test_a_model_that_is_not_finite_gets_a_reason_and_no_picture(tmp_path):
    no_paths = replace(made_up.paths(components=0), distance=np.full((16, 24), np.nan))
    logs.write(tmp_path, [logs.start(), no_paths, made_up.jsd(factor=np.nan)])
    runs = runs_in(tmp_path)
    paths, layers = contents("trajectories", runs), contents("layers", runs)
    assert paths["Paths along recurrence"]["figure"] is None
    assert "not finite" in paths["Paths along recurrence"]["note"]
    del layers["Depth of thinking over training"]
    for content in (paths["Distance to the last state"], *layers.values()):
        assert "not finite" in [trace["name"] for trace in content["figure"]["data"]]


def test_signals_of_several_runs_say_whose_they_are_and_show_the_worst_block(tmp_path):
    for name, loss in (("fine", 3.0), ("broken", np.inf)):
        record = logs.signals(49)
        logs.write(tmp_path / name, [logs.start(), replace(record, per_step={"loss": np.full(50, loss)})], name)
    runs = runs_in(tmp_path)
    (band,) = contents("signals", runs)["Loss"]["figure"]["layout"]["shapes"]
    assert band["label"]["text"] == "broken: not finite"
    curves = contents("signals", runs)["Typical norm, worst block"]["figure"]["data"]
    assert {curve["name"] for curve in curves} == {"fine", "broken"}
    np.testing.assert_allclose(curves[0]["y"], record.per_layer["norm"].max(1))


def test_a_signal_that_is_measured_rarely_is_not_left_out(tmp_path):
    records = []
    for index in range(40):
        record, values = logs.signals(50 * index + 49), np.full(50, np.nan)
        values[0] = 1.0 if index == 3 else np.nan
        records.append(replace(record, per_step=record.per_step | {"rare": values}, declared=(Signal("rare"),)))
    logs.write(tmp_path, [logs.start(), *records])
    assert "Rare" in contents("signals", runs_in(tmp_path))


def test_a_last_short_window_shows_the_step_jumps_before_it(tmp_path):
    whole, short = made_up.jumps(99, count=20), made_up.jumps(109, count=20)
    short = replace(short, distance={"token": short.distance["token"]})
    logs.write(tmp_path, [logs.start(), whole, short])
    curves = contents("jumps", runs_in(tmp_path))["Distance ‖b − a‖"]["figure"]["data"]
    (curve,) = [trace for trace in curves if trace["name"].startswith("step (at step 99)")]
    np.testing.assert_array_equal(curve["x"], whole.distance["step"].cdf(3)[0])


def test_old_records_take_the_names_of_looped_blocks_from_the_jumps(tmp_path):
    looped = replace(made_up.jumps(layers=3, count=9), layers=((0, 0), (0, 1), (1, 0)))
    logs.write(tmp_path, [logs.start(), looped, made_up.jsd(layers=3)])
    axis = contents("layers", runs_in(tmp_path))["Mean JSD by block"]["figure"]["layout"]["xaxis"]
    assert axis["ticktext"] == ["0", "0 (call 2)", "1"]


def test_the_report_writes_its_figures_without_a_browser(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    logs.write(tmp_path / "logs/深度", [logs.start(), made_up.loss(length=32), made_up.loss(length=32, split="train")])
    assert cli.main(["report", "logs", "--figures", "paper/figures", "--format", "svg"]) == 0
    files = {path.name: path.read_text() for path in (tmp_path / "paper/figures").iterdir()}
    assert f"Wrote {len(files)} figures" in capsys.readouterr().out
    for split in ("train", "val"):
        text = files[f"loss_loss_by_position_{split}.svg"]
        assert ("深度" in text, 'width="244.8pt"' in text, "T⁻ᵅ" in text) == (True, True, True)
    assert cli.main(["report", "logs", "--figures", f"paper/figures/{min(files)}"]) == 1
    assert "cannot be written" in capsys.readouterr().err
