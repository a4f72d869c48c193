"""The detector's state of earlier releases."""

import json
from pathlib import Path

import torch

from lightning_hstats import Recorder, SpikeAlerts, Stability
from lightning_hstats.health.alerts.judge import Judge
from lightning_hstats.health.alerts.migration import migrated
from tests.support.models import GPT

SAMPLES = Path(__file__).parents[2] / "samples"


def test_each_baseline_of_version_1_lands_on_its_signal():
    old = torch.load(SAMPLES / "v1/step-112.ckpt", weights_only=True)["callbacks"]["HStats"]["monitors"]["SpikeAlerts"]
    judge = Judge()
    judge.load_state_dict(migrated(old)["judge"])
    new, levels = judge.state_dict()["signals"], old["judge"]["arrays"]["level"]
    assert (new["loss"]["level"], new["grad_norm"]["level"]) == (levels[:1], levels[1:2])
    assert (new["norm"]["level"], new["first_norm"]["level"]) == (levels[2::6], levels[6::6])
    assert (judge.age, judge.incidents.kinds) == (112, ("spike",))


def test_a_state_of_version_2_keeps_its_baselines_and_its_open_incident(tmp_path):
    """The sample is of 125 steps of AdamW on `BATCHES`, with a weight of block 1 scaled before step 110."""
    state, monitor = torch.load(SAMPLES / "v2/spike-alerts-state.pt", weights_only=True), SpikeAlerts()
    saved = {"version": 2, "step": 125, "monitors": {"SpikeAlerts": state}}
    Recorder(GPT(), [monitor, Stability()], log_dir=tmp_path, state=saved).close()
    assert (
        monitor.detector.rules.state_dict()["signals"]["weight_norm"]["level"]
        == state["judge"]["signals"]["weight_norm"]["level"]
    )
    onset, alert, persists = monitor.incident
    assert (monitor.last_healthy_step, onset, persists) == (109, 110, True)
    line = json.loads((SAMPLES / "v2/alerts.jsonl").read_text())
    assert (line["cause"], line["evidence"]) == ("weights", [vars(each) for each in alert.evidence])
