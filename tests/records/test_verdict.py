"""Green means that the steps were judged and were healthy."""

import json
from dataclasses import replace

import numpy as np
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_hstats import HStats, PositionLoss, SpikeAlerts, cli, read_run
from lightning_hstats.records.base import End
from lightning_hstats.records.reading.verdict import judge
from tests.outputs import made_up
from tests.support import logs
from tests.support.models import Lit, token_batches
from tests.support.runs import fit


def healthy(*steps, **fields):
    return [replace(logs.signals(step), **fields) for step in steps or (49, 99, 149)]


def ended(step, status="finished", error=None):
    return End(step=step, status=status, error=error, time=2.0)


CASES = {
    "healthy": ([*healthy(), ended(149)], "good", "healthy", "No alerts."),
    "live": ([*healthy(), made_up.loss(160)], "good", "healthy", "No alerts."),
    "too short": ([*healthy(49), ended(49)], "unsure", "warming_up", "judged from the 100th step on"),
    "a gap": (healthy(49, 149, 199), "unsure", "incomplete", "Not judged: steps 50–99."),
    "the monitor was lost": ([*healthy(), ended(160)], "unsure", "incomplete", "Not judged: steps 150–160."),
    "only stored": (healthy(judged=np.zeros(50, int)), "unsure", "unwatched", "Not judged"),
    "ignored": (healthy(ignored=("drop",)), "unsure", "healthy", "Ignored: drop."),
    "failed": (
        [*healthy(), ended(149, "failed", "KeyError")],
        "bad",
        "incomplete",
        "Failed with KeyError after step 149",
    ),
    "unwatched and NaN": ([made_up.jumps(49, count=9, factor=np.nan)], "bad", "unwatched", "not finite by step 49"),
    "the worst comes late": (
        [*healthy(), *(made_up.incident(step, value=value, baseline=1.0) for step, value in ((60, 2.0), (70, 0.01)))],
        "bad",
        "alerts",
        "2 alerts. The worst: spike at step 70",
    ),
    "non-finite is worst": (
        [*healthy(), made_up.incident(60, value=1e9, baseline=1.0), made_up.incident(70, kind="non_finite")],
        "bad",
        "alerts",
        "The worst: non_finite at step 70",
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


class Ruined(Lit):
    def on_train_batch_start(self, batch, batch_idx):
        if self.global_step == 112:
            next(self.parameters()).data.fill_(np.nan)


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
    assert "loss: not finite since step 11" in printed
    assert "nats" not in printed
