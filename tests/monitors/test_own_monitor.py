"""The example of a user's monitor: merged over ranks, stored, drawn and judged."""

import runpy
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
from scipy.stats import kurtosis

from lightning_hstats import HStats, HStatsWarning, SpikeAlerts, read_run
from tests.callback.test_ranks import uneven
from tests.support import reference, sharding
from tests.support.models import GPT, Lit, token_batches
from tests.support.runs import events, fit

EXAMPLES = Path(__file__).parents[2] / "examples"


def example_monitor():
    with patch.object(sys, "path", [str(EXAMPLES), *sys.path]):
        return runpy.run_path(str(EXAMPLES / "kurtosis_per_block.py"))["Kurtosis"]()


def _on_two(directory):
    batches = uneven(4)[dist.get_rank() :: 2]
    fit(directory, Lit(lr=0), batches, HStats([example_monitor()]), **sharding.options("ddp"))


def test_it_is_the_mean_over_all_ranks_tokens(tmp_path, on_ranks):
    on_ranks(_on_two, tmp_path)
    model, by_batch = GPT(), []
    for batch in uneven(4):
        states = reference.block_outputs(model.blocks, lambda batch=batch: model(batch[:, :-1]))[1]
        by_batch.append(kurtosis(states, axis=-1, fisher=False).reshape(3, -1))
    expected = [np.concatenate(by_batch[start : start + 2], 1).mean(1) for start in (0, 2)]
    np.testing.assert_allclose(read_run(tmp_path).signals[0].per_layer["kurtosis"], expected, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.figures
def test_it_is_judged_and_drawn(tmp_path):
    def one_channel(_block, _args, output):
        """All of each state's length goes into one channel, so its norm stays."""
        faulty = module.global_step >= 110
        return torch.nn.functional.pad(output.norm(dim=-1, keepdim=True), (0, 15)) + 0.1 * output if faulty else None

    module = Lit(lr=1e-3)
    module.model.blocks[2].register_forward_hook(one_channel)
    alerts = SpikeAlerts(ignore=["jump", "jump_max", "loss", "norm", "grad_norm"])
    fit(tmp_path, module, token_batches(115, rows=8), HStats([example_monitor(), alerts]))
    assert [(alert.step, alert.signal, alert.layer) for alert in read_run(tmp_path).alerts] == [(110, "kurtosis", 2)]
    assert "hstats_signal/kurtosis/by_step" in events(tmp_path).Tags()["images"]


def test_values_of_another_shape_switch_only_that_monitor_off(tmp_path):
    monitor = example_monitor()
    monitor.measure_block = lambda states: {"kurtosis": states.mean()}
    with pytest.warns(HStatsWarning, match=r"Kurtosis failed.*as \[batch, time\]"):
        fit(tmp_path, Lit(), token_batches(2), HStats([monitor, SpikeAlerts()]))
    assert read_run(tmp_path).signals[0].steps.tolist() == [0, 1]
