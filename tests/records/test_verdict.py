"""Green means that the steps were judged and were healthy."""

import json
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from benchmarks.tab import logs, made_up
from lightning_hstats import HStats, PositionLoss, Signal, SpikeAlerts, cli, read_run
from lightning_hstats.dashboard import summary
from lightning_hstats.dashboard.runs import Logs
from lightning_hstats.outputs.closing import Closing
from lightning_hstats.records.alerts import Alert, Ending
from lightning_hstats.records.base import End
from lightning_hstats.records.findings import Checked, Finding, Found
from lightning_hstats.records.reading.verdict import judge
from lightning_hstats.records.rewinds import RewindEvent, Rewound
from tests.dashboard.test_pages import runs_in
from tests.support.models import Lit, token_batches
from tests.support.runs import fit


def healthy(*steps, **fields):
    return [replace(logs.signals(step), **fields) for step in steps or (49, 99, 149)]


def ended(step, status="finished", error=None):
    return End(step=step, status=status, error=error, time=2.0)


def alert(step=60, ending=None, factor=6):
    """An alert's records. The signals of `healthy` never move, so nothing can be inferred from them."""
    yield made_up.incident(step, raised_at=step, value=15.0 * factor, baseline=15.0)
    if ending:
        yield Ending(step=step + 30, raised_at=step, kind="spike", ended=ending, ended_after=2)


def rewound(step, to_step, onset, **fields):
    called = Alert(step=onset, raised_at=onset, kind="spike", signal="norm", layer=2)
    event = RewindEvent(step=step, to_step=to_step, alert=called, lr_factor=1.0, onset=onset, **fields)
    return Rewound(step=step - 1, event=event)


def found(severity, check="future_leak", step=0):
    finding = Finding(check=check, severity=severity, step=step, summary="It is <b>wrong</b>.", advice="Mend it.")
    return Found(step=step, finding=finding)


CHECKED = Checked(step=0, passed=("double_bos", "eval_mode"), not_made={"replicas_differ": "there is one process"})

CASES = {
    "passed": (
        [*healthy(), *alert(60, "passed")],
        "unsure",
        "alerts",
        "Spike at step 60, recovered after 2 steps: the",
    ),
    "lasted": ([*healthy(), *alert(60, "lasted")], "bad", "alerts", "Unstable since step 60: the typical norm of"),
    "new data": ([*healthy(), *alert(60, "data")], "unsure", "alerts", "Data changed at step 60"),
    "undone": ([*healthy(), *alert(60, "lasted"), rewound(75, 50, 60)], "unsure", "alerts", "step 60 was undone"),
    "one of two lasts": ([*healthy(), *alert(60, "passed"), *alert(110, "lasted")], "bad", "alerts", "since step 110"),
    "two last": (
        [*healthy(), *alert(60, "lasted"), *alert(110, "lasted", factor=99)],
        "bad",
        "alerts",
        "since step 60",
    ),
    "given up": (
        [*healthy(), *alert(140), rewound(150, 100, 140, stop_reason="it recurs"), ended(149, "stopped")],
        "bad",
        "alerts",
        "Recovery gave up at step 150: it restored step 100 and stopped the run, since it recurs.",
    ),
    "an error": ([*healthy(), found("error")], "bad", "alerts", "Error (future_leak): It is <b>wrong</b>."),
    "a warning": ([*healthy(), found("warning")], "unsure", "healthy", "Warning (future_leak)"),
    "checked": ([*healthy(), CHECKED], "good", "healthy", "No alerts. 2 checks passed."),
    "short and checked": ([*healthy(49), CHECKED], "unsure", "warming_up", "2 checks passed"),
    "healthy": ([*healthy(), ended(149)], "good", "healthy", "No alerts."),
    "live": ([*healthy(), made_up.loss(160)], "good", "healthy", "No alerts."),
    "too short": ([*healthy(49), ended(49)], "unsure", "warming_up", "spike detection needs 100 steps"),
    "a gap": (healthy(49, 149, 199), "unsure", "incomplete", "Not checked for anomalies: steps 50–99."),
    "the monitor was lost": (
        [*healthy(), ended(160)],
        "unsure",
        "incomplete",
        "Not checked for anomalies: steps 150–160.",
    ),
    "only stored": (healthy(judged=np.zeros(50, int)), "unsure", "unwatched", "Not checked for anomalies"),
    "ignored": (healthy(ignored=("drop",)), "unsure", "healthy", "Ignored: drop."),
    "failed": (
        [*healthy(), ended(149, "failed", "KeyError")],
        "bad",
        "incomplete",
        "Failed with KeyError after step 149",
    ),
    "unwatched and NaN": ([made_up.jumps(49, count=9, factor=np.nan)], "bad", "unwatched", "Not finite since step 49"),
    "the worst comes late": (
        [*healthy(), *(made_up.incident(step, value=value, baseline=15.0) for step, value in ((60, 30), (70, 0.15)))],
        "bad",
        "alerts",
        "step 70, with no recovery so far: the typical norm of block 2 fell from 15 to 0.15. "
        "It is the worst of 2 alerts.",
    ),
    "non-finite is worst": (
        [*healthy(), made_up.incident(60, value=1e9, baseline=1.0), made_up.incident(70, kind="non_finite")],
        "bad",
        "alerts",
        "step 70, with no recovery so far: the typical norm of block 2 was not finite",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_verdict(tmp_path, case):
    records, level, status, text = CASES[case]
    logs.write(tmp_path, [logs.start(), *records])
    verdict = judge(read_run(tmp_path))
    assert (verdict.level, verdict.status) == (level, status)
    assert text in verdict.text
    assert ("No alerts." in verdict.text) == (level == "good")


def with_loss(losses):
    """Signals of 150 steps, with `losses` by step in place of a loss of 3."""
    for record in healthy():
        loss = np.array([losses.get(step, 3.0) for step in record.steps.tolist()])
        yield replace(record, per_step=record.per_step | {"loss": loss})


@pytest.mark.parametrize(
    ("losses", "level", "text"),
    [
        ({60: 9.0, 61: 6.0}, "unsure", "Spike at step 60, recovered after 2 steps: the loss rose from 3 to 9."),
        (
            dict.fromkeys(range(60, 150), 9.0),
            "bad",
            "Diverged: the recent median loss is 9, up from 3. Unstable since step 60",
        ),
        (
            {60: 9.0} | dict.fromkeys(range(100, 150), 56.0),
            "bad",
            "Diverged: the recent median loss is 56, up from 3. Unstable",
        ),
    ],
)
def test_an_alert_without_a_stored_ending_is_judged_by_its_signal(tmp_path, losses, level, text):
    incident = made_up.incident(60, signal="loss", layer=None, value=9.0, baseline=3.0)
    logs.write(tmp_path, [logs.start(), *with_loss(losses), incident, ended(149)])
    verdict = judge(read_run(tmp_path))
    assert (verdict.level, verdict.text[: len(text)]) == (level, text)


@pytest.mark.parametrize(
    ("sample", "text"), [("v1", "Spike at step 105, recovered after 1 step"), ("v2/rewound", "was undone")]
)
def test_the_verdict_on_what_earlier_releases_stored(sample, text):
    verdict = judge(read_run(Path(__file__).parents[1] / "samples" / sample))
    assert (verdict.level, verdict.silent) == ("unsure", False)
    assert text in verdict.text


def test_a_rescued_runs_loss_is_of_the_steps_since(tmp_path):
    losses = dict.fromkeys(range(110, 125), np.inf) | dict.fromkeys(range(125, 150), 2.7)
    curves = [made_up.loss(99, split="train"), replace(made_up.loss(149, split="train"), non_finite=7)]
    undone_validation = replace(made_up.loss(120), non_finite=7)
    records = [*with_loss(losses), *curves, made_up.loss(80), undone_validation, *alert(110), rewound(125, 100, 110)]
    logs.write(tmp_path, [logs.start(), *records, ended(149)])
    [run] = runs_in(tmp_path)
    loss = summary.summarise(run)["loss"]
    assert (run.verdict.level, loss["train"]["over"], loss["val"]["step"]) == ("unsure", "steps 125–149", 80)
    assert loss["train"]["mean"] == pytest.approx(2.7)


def test_the_loss_of_a_run_with_signals_alone(tmp_path):
    logs.write(tmp_path, [logs.start(), *with_loss({149: 8.0})])
    cell = summary.row(runs_in(tmp_path)[0])["cells"][0]
    assert (cell["text"], cell["hint"]) == ("3.1", "train loss, steps 100–149")


@pytest.mark.parametrize(("pause", "age", "silent"), [(1, 60, False), (1, 600, True), (600, 3000, False)])
def test_a_run_is_silent_once_it_is_long_overdue_by_its_own_pace(tmp_path, monkeypatch, pause, age, silent):
    now = time.time()
    for index, record in enumerate([logs.start(), *healthy()]):
        logs.write(tmp_path, [record], time=now - (3 - index) * pause)
    found_logs = Logs({str(tmp_path): ""})
    found_logs.refresh()
    assert found_logs.runs[0].verdict.level == "good"
    monkeypatch.setattr(time, "time", lambda: now + age)
    found_logs.refresh()
    verdict = found_logs.runs[0].verdict
    assert (verdict.silent, verdict.level) == (silent, "unsure" if silent else "good")


def test_a_resume_names_the_failure_before_it(tmp_path):
    logs.write(tmp_path / "version_0", [logs.start(), *healthy(), ended(149, "failed", "KeyError")])
    logs.write(tmp_path / "version_1", [logs.start(100, "first", 5.0), *healthy(149), ended(149)], branch="second")
    run, branch = runs_in(tmp_path)
    assert (run.verdict.level, run.verdict.text) == ("unsure", "Resumed after it failed with KeyError after step 149.")
    assert (branch.verdict.level, branch.verdict.brief, branch.state) == ("bad", "Failed with KeyError", "abandoned")


def test_a_run_that_was_given_up_and_resumed_is_no_longer_stopped(tmp_path):
    gave_up = [*alert(140), rewound(150, 100, 140, stop_reason="it recurs"), ended(149, "stopped")]
    logs.write(tmp_path / "version_0", [logs.start(), *healthy(), *gave_up])
    logs.write(tmp_path / "version_1", [logs.start(150, "first", 5.0), *healthy(199), ended(199)], branch="second")
    run = read_run(tmp_path)
    assert (run.gave_up, judge(run).level) == (None, "unsure")
    assert "stopped" not in judge(run).text.lower()


def test_a_sweep_is_sorted_by_how_its_runs_stand(tmp_path):
    names = ["given up", "failed", "lasted", "an error", "a warning", "undone", "too short", "healthy"]
    for name in sorted(names):
        logs.write(tmp_path / name, [logs.start(), *CASES[name][0]], name)
    assert [run.label for run in sorted(runs_in(tmp_path), key=lambda run: run.order)] == names


def ending_at(loss, since=100):
    return with_loss(dict.fromkeys(range(since, 150), loss))


def test_runs_are_ranked_by_the_harm_to_their_loss(tmp_path):
    runs = {
        "diverged far": [*ending_at(2695.0), *alert(100, "lasted", factor=2)],
        "diverged without an alert": ending_at(90.0),
        "diverged": [*ending_at(7.0), *alert(100, "lasted", factor=3)],
        "failed": [*ending_at(3.3), ended(149, "failed", "KeyError")],
        "unstable and worse": [*ending_at(3.9), *alert(100, "lasted", factor=2)],
        "unstable": [*ending_at(3.0), *alert(100, "lasted", factor=500)],
        "healthy": ending_at(3.3),
    }
    for name in sorted(runs):
        logs.write(tmp_path / name, [logs.start(), *runs[name]], name)
    ranked = sorted(runs_in(tmp_path), key=lambda run: run.order)
    assert [run.label for run in ranked] == list(runs)
    assert ranked[0].verdict.text.startswith("Diverged: the recent median loss is 2,695, up from 3. Unstable since")
    assert ranked[4].verdict.text.endswith("The recent median loss is 3.9, up from 3.")


@pytest.mark.parametrize(
    ("records", "has_diverged"),
    [
        (list(ending_at(800.0, since=2)), True),
        ([*ending_at(2695.0), *alert(100, "passed")], True),
        (list(ending_at(9.0)), False),
        ([*ending_at(20.0), *alert(100, "data")], False),
        ([*ending_at(2695.0, since=125), *alert(125), rewound(150, 100, 125)], False),
        (list(with_loss({149: 2695.0})), False),
        (list(with_loss(dict.fromkeys(range(150), 900.0) | {0: 100.0})), False),
        ([*with_loss({step: 0.001 * step - 0.05 for step in range(150)}), *alert(100, "lasted")], False),
    ],
    ids=["at once", "its alert passed", "harder data", "new data", "undone", "one batch", "a sum", "an RL loss"],
)
def test_a_loss_has_diverged_only_where_nothing_else_explains_it(tmp_path, records, has_diverged):
    logs.write(tmp_path, [logs.start(), *records])
    assert ("Diverged" in judge(read_run(tmp_path)).text) == has_diverged


class Ruined(Lit):
    def on_train_batch_start(self, batch, batch_idx):
        if self.global_step == 112:
            next(self.parameters()).data.fill_(np.nan)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["ignored", "resumed without alerts"])
def test_a_run_that_is_nan_is_never_green_and_shows_no_finite_loss(tmp_path, capsys, how):
    batches, options = token_batches(120, rows=1), {"val": token_batches(1), "val_check_interval": 100}
    monitors = [PositionLoss(every_n_steps=30), SpikeAlerts(ignore="non_finite" if how == "ignored" else ())]
    if how != "ignored":
        saver = ModelCheckpoint(tmp_path, "saved", every_n_train_steps=110)
        fit(tmp_path, Lit(lr=0), batches, HStats(monitors), saver, enable_checkpointing=True, max_steps=110, **options)
        monitors, options["ckpt_path"] = monitors[:1], tmp_path / "saved.ckpt"
    fit(tmp_path, Ruined(lr=0), batches, HStats(monitors), **options)
    capsys.readouterr()

    assert cli.main(["report", str(tmp_path), "--json"]) == 0
    [run] = json.loads(capsys.readouterr().out)["runs"]
    assert (run["level"], run["status"], run["alerts"]) == ("bad", "incomplete", [])
    assert {split: curve["mean"] for split, curve in run["loss"].items()} == {"train": None, "val": None}
    assert cli.main(["report", str(tmp_path), "-o", str(tmp_path / "report.html")]) == 0
    printed = capsys.readouterr().out
    assert "Not finite since step 11" in printed
    assert "loss: not finite" in printed
    assert "nats" not in printed


@pytest.mark.parametrize("case", CASES)
def test_the_closing_line_gives_the_verdict_of_the_stored_run(tmp_path, caplog, case):
    records, closing = [logs.start(), *CASES[case][0]], Closing()
    if not isinstance(records[-1], End):
        records.append(ended(max(record.step for record in records)))
    logs.write(tmp_path, records)
    for record in records:
        closing.add(record)
    closing.print("logs")
    verdict, (said, _) = judge(read_run(tmp_path)), caplog.records
    assert said.message.endswith(verdict.text[1:])
    assert len(verdict.brief) <= 32
    is_only_unchecked = verdict.text.startswith(("No alerts", "Not checked", "Ignored"))
    assert said.levelname == ("INFO" if is_only_unchecked else "WARNING")


def test_an_alert_on_a_users_signal_is_named_by_its_label(tmp_path):
    incident = made_up.incident(60, signal="own")
    signals = replace(incident.signals, declared=(Signal("own", label="top channel's share"),))
    logs.write(tmp_path, [logs.start(), *healthy(), replace(incident, signals=signals)])
    assert "the top channel's share of block 2" in judge(read_run(tmp_path)).text
