"""Signals that a user's monitor declares, and models whose blocks are skipped or repeated."""

import numpy as np
import pytest
import torch
import torch.distributed as dist

from lightning_hstats import HStats, Monitor, SetupError, Signal, SpikeAlerts, read_run
from tests.health.alerts.faults import BATCHES, Faulty
from tests.support import reference, sharding
from tests.support.models import GPT, Lit
from tests.support.runs import fit, scalars

MERGES = {"mean": np.mean, "sum": np.sum, "max": np.max, "min": np.min}


class Channel(Monitor):
    """The first value of each state, which is negative as often as not; and the step, on every third one."""

    signals = (
        *(Signal(merge, per="block", merge=merge, scale="linear", bad="either", least_change=20) for merge in MERGES),
        Signal("third", scale="linear", bad=None, tag="mine/third"),
    )

    def measure_block(self, states):
        return dict.fromkeys(MERGES, states[..., 0])

    def measure_step(self, step):
        return {} if step.index % 3 else {"third": torch.tensor(-float(step.index))}


def _train(directory, ranks):
    batches = BATCHES[:8][dist.get_rank() :: 2] if ranks else BATCHES[:8]
    options = sharding.options("ddp") if ranks else {"accumulate_grad_batches": 2}
    fit(directory, Lit(lr=0), batches, HStats([Channel()]), **options)


@pytest.mark.parametrize("ranks", [False, True])
def test_a_signal_is_merged_over_tokens_batches_and_ranks_and_stored_without_spike_alerts(tmp_path, on_ranks, ranks):
    on_ranks(_train, tmp_path, ranks) if ranks else _train(tmp_path, ranks)
    (signals,), model = read_run(tmp_path).signals, GPT()
    states = reference.block_outputs(model.blocks, lambda: model(torch.cat(BATCHES[2:4])[:, :-1]))[1]
    for name, merge in MERGES.items():
        np.testing.assert_allclose(signals.per_layer[name][1], merge(states[..., 0], (1, 2)), rtol=1e-4, err_msg=name)
    np.testing.assert_array_equal(signals.per_step["third"], [0, np.nan, np.nan, -3])
    assert set(Channel.signals) <= set(signals.declared)
    assert not signals.judged.any()
    logged = scalars(tmp_path)
    assert (logged["mine/third"], logged["hstats_signal/max"]) == ({3: -3}, {3: signals.per_layer["max"][-1].max()})
    assert "hstats_alerts/count" not in logged


class Largest(Monitor):
    signals = (Signal("largest", per="block", merge="max"),)

    def measure_block(self, states):
        return {"largest": states.abs().amax(-1)}


def test_a_users_signal_alerts_with_its_token_and_replays_without_the_monitor(tmp_path):
    others = ["norm", "jump", "norm_max", "jump_max", "loss"]
    fit(tmp_path, Faulty(place=(5, 7)), BATCHES, HStats([SpikeAlerts(ignore=others), Largest()]))
    run = read_run(tmp_path)
    assert [(a.step, a.signal, a.layer, a.sample, a.position) for a in run.alerts] == [(110, "largest", 1, 5, 7)]
    assert [alert.signal for alert in SpikeAlerts(ignore=others).replay(run)] == ["largest"]
    assert run.signals[3].judged.tolist() == [1] * 24 + [2]


def test_names_that_cannot_work_are_refused(tmp_path):
    class Clashing(Monitor):
        signals = (Signal("norm"),)

    with pytest.raises(SetupError, match="'norm'"):
        fit(tmp_path, Lit(), BATCHES[:1], HStats([Clashing()]))
    with pytest.raises(SetupError, match=r"`ignore` takes .*'largest'.*but is \('large',\)"):
        fit(tmp_path, Lit(), BATCHES[:1], HStats([Largest(), SpikeAlerts(ignore="large")]))
    with pytest.raises(SetupError, match="at most 10,000"):
        SpikeAlerts(every_n_steps=10**9)


@pytest.mark.parametrize(
    "fields", [{"name": "a b"}, {"per": "token"}, {"least_change": 0.5}, {"bad": "either", "limit": 3}]
)
def test_a_declaration_that_cannot_work_is_refused(fields):
    with pytest.raises(SetupError, match=list(fields)[-1]):
        Signal(**{"name": "mine"} | fields)


class Routed(GPT):
    """Runs the blocks that `route(step)` lists, and multiplies block 2's output from step 110 on."""

    def __init__(self, route, factor):
        super().__init__(layers=4)
        self.route, self.step = route, 0
        self.blocks[2].register_forward_hook(lambda _m, _a, output: output * (factor if self.step >= 110 else 1))

    def hidden(self, ids):
        x = self.embed(ids)
        for block in self.route(self.step):
            x = self.blocks[block](x)
        return x


ROUTES = {
    "skipped": lambda step: [0, 2, 3] if step % 2 else [0, 1, 2, 3],
    "skipped at first": lambda step: [0, 1, 3] if step % 3 == 0 else [0, 1, 2, 3],
    "looped": lambda step: [0, 1, 1, 1, 2, 3],
    "looped at random": lambda step: [0, *[1] * (1 + step * 7 % 4), 2, 3],
}


@pytest.mark.slow
@pytest.mark.parametrize("route", ROUTES)
def test_a_scaled_block_is_named_among_skipped_and_looped_ones(tmp_path, route):
    class Stepping(Lit):
        def on_train_batch_start(self, *_):
            self.model.step = self.global_step

    monitor = SpikeAlerts()
    fit(tmp_path, Stepping(Routed(ROUTES[route], 300), lr=1e-3), BATCHES, HStats([monitor]))
    assert [(alert.step, alert.layer) for alert in read_run(tmp_path).alerts] == [(110, 2)]
    onset, alert, persists = monitor.incident
    assert (monitor.last_healthy_step, onset, alert.layer, persists) == (109, 110, 2, True)
