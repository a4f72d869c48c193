"""The detector's state of earlier releases."""

from pathlib import Path

import torch

from lightning_hstats.alerts.judge import Judge
from lightning_hstats.alerts.migration import from_version_1

SAMPLES = Path(__file__).parents[1] / "samples"


def test_each_baseline_of_version_1_lands_on_its_signal():
    old = torch.load(SAMPLES / "v1/step-112.ckpt", weights_only=True)["callbacks"]["HStats"]["monitors"]["SpikeAlerts"]
    judge = Judge()
    judge.load_state_dict(from_version_1(old)["judge"])
    new, levels = judge.state_dict()["signals"], old["judge"]["arrays"]["level"]
    assert (new["loss"]["level"], new["grad_norm"]["level"]) == (levels[:1], levels[1:2])
    assert (new["norm"]["level"], new["first_norm"]["level"]) == (levels[2::6], levels[6::6])
    assert (judge.age, judge.incidents.kinds) == (112, ("spike",))
