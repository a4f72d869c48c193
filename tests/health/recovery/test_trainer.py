"""Recovery under a real Trainer."""

import gc
import json
import pickle
from copy import deepcopy
from unittest.mock import Mock

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging, StochasticWeightAveraging
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from lightning_hstats import HStats, HStatsWarning, JumpNorms, Rewind, SetupError, SpikeAlerts, read_run
from lightning_hstats.health.recovery import copies, host_memory
from tests.health.alerts.faults import Faulty
from tests.health.recovery.support import BATCHES, Plant, adam, check_rewind, recovering, scaled, told
from tests.support.checks import train_both
from tests.support.models import GPT, Lit, usual_loss
from tests.support.runs import assert_same_weights, events, fit, scalars, weights


def with_scaler():
    return {"plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 2.0**8, growth_interval=7))]}


SETTINGS = {
    "plain": dict,
    "accumulation": lambda: {"accumulate_grad_batches": 3},
    "bf16-mixed": lambda: {"precision": "bf16-mixed"},
    "bf16-true": lambda: {"precision": "bf16-true"},
    "loss scaler": with_scaler,
    "clipping": lambda: {"gradient_clip_val": 0.5},
}


@pytest.mark.slow
@pytest.mark.parametrize("setting", SETTINGS)
def test_a_rewound_run_equals_one_that_skipped_those_batches(tmp_path, setting):
    batches = BATCHES[: 108 if setting == "accumulation" else 36]
    module, clean = check_rewind(tmp_path, adam, batches, options=SETTINGS[setting])
    if setting == "loss scaler":
        assert module.trainer.scaler.state_dict() == clean.trainer.scaler.state_dict()


@pytest.mark.slow
@pytest.mark.parametrize(("at", "back"), [(3, (5, 0)), (20, (25, 10)), (23, (25, 10)), (36, (37, 20))])
def test_only_a_snapshot_with_healthy_steps_after_it_is_restored(tmp_path, at, back):
    check_rewind(tmp_path, adam, BATCHES[:37], at=at, back=back)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["Adafactor", "NAdam", "Adagrad", "Rprop", "ASGD"])
def test_other_optimizers(tmp_path, optimizer):
    check_rewind(tmp_path, lambda: adam(optimizer=getattr(torch.optim, optimizer)), BATCHES[:33])


@pytest.mark.slow
def test_a_compiled_model(tmp_path):
    check_rewind(tmp_path, lambda: adam(model=torch.compile(GPT(), backend="aot_eager", fullgraph=True)), BATCHES[:33])


class TwoOptimizers(Lit):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(usual_loss(self.model, batch))
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        inner = [weight for weight in self.model.blocks.parameters() if weight.dim() == 2]
        rest = [weight for weight in self.parameters() if all(weight is not other for other in inner)]
        return [torch.optim.Muon(inner, lr=1e-3), torch.optim.AdamW(rest, lr=1e-3)]


def test_several_optimizers(tmp_path):
    check_rewind(tmp_path, TwoOptimizers, BATCHES[:33])


class WithBuffers(GPT):
    def __init__(self):
        super().__init__()
        self.head.weight, self.batch_norm = self.embed.weight, nn.BatchNorm1d(16)
        self.places.requires_grad_(False)
        self.register_buffer("rebound", torch.zeros(()))
        self.register_buffer("repeated", torch.ones(1, 3).expand(4, 3), persistent=False)
        self.register_buffer("transposed", torch.zeros(3, 5).T)
        self.register_buffer("empty", torch.zeros(0))
        self.register_buffer("flags", torch.ones(7, dtype=torch.bool))

    def forward(self, ids):
        states = self.hidden(ids)
        self.rebound = self.rebound + states.detach().mean()
        self.transposed += states.detach()[0, :5, :3]
        return self.head(self.norm(self.batch_norm(states.mT).mT))


def test_buffers_go_back_too(tmp_path, monkeypatch):
    monkeypatch.setattr(host_memory, "_BLOCK", 1001)  # so that tensors lie across blocks
    module, clean = check_rewind(tmp_path, lambda: adam(model=WithBuffers()), BATCHES[:33])
    assert_same_weights(list(module.buffers()), list(clean.buffers()))


@pytest.mark.parametrize("first", [True, False])
def test_an_average_of_the_weights_goes_back(tmp_path, first):
    module, clean, callbacks = adam(), adam(), [EMAWeightAveraging(decay=0.9), recovering()]
    fit(tmp_path, module, BATCHES[:33], Plant(29), *callbacks[:: 1 if first else -1])
    fit(tmp_path / "clean", clean, BATCHES[:20] + BATCHES[30:33], EMAWeightAveraging(decay=0.9))
    # An average that is updated after the rewind takes in the restored weights once more.
    torch.testing.assert_close(weights(module), weights(clean), rtol=0, atol=0 if first else 2e-3)


def test_a_stochastic_average_forgets_the_undone_epochs(tmp_path):
    averaging, module = StochasticWeightAveraging(1e-3, swa_epoch_start=12), adam()
    fit(tmp_path, module, BATCHES[:2], Plant(23), averaging, recovering(), max_epochs=15)
    assert told(read_run(tmp_path).rewinds) == [(25, 10, 1)]
    assert averaging.n_averaged == 2
    assert all(weight.isfinite().all() for weight in weights(module))


@pytest.mark.slow
def test_a_lasting_fault_is_rewound_and_the_baselines_go_back(tmp_path):
    check_rewind(tmp_path, adam, BATCHES[:170], at=119, back=(130, 110), fault=scaled)


@pytest.mark.slow
def test_a_second_fault_soon_after_a_rewind_is_seen_against_the_old_baselines(tmp_path):
    fit(tmp_path, adam(), BATCHES[:150], Plant(119, 131, fault=scaled), recovering())
    run = read_run(tmp_path)
    assert told(run.rewinds) == [(130, 110, 1), (140, 110, 0.5)]
    assert [(alert.step, alert.layer) for alert in run.alerts] == [(119, 1), (131, 1)]
    assert run.alerts[1].baseline == pytest.approx(run.alerts[0].baseline, rel=0.1)


@pytest.mark.slow
def test_a_spike_that_heals_rewinds_nothing(tmp_path):
    train_both(tmp_path / "run", Faulty, BATCHES[:135], recovering())
    run = read_run(tmp_path / "run")
    assert ([alert.step for alert in run.alerts], run.rewinds) == ([110], [])


def test_a_nan_that_passes_within_one_window_is_still_rewound(tmp_path):
    module = adam()
    module.loss_fn = lambda model, batch: usual_loss(model, batch) + (torch.nan if module.global_step == 28 else 0)
    fit(tmp_path, module, BATCHES[:62], recovering(every=20, judged=100))
    assert told(read_run(tmp_path).rewinds) == [(40, 20, 1)]


def test_faults_from_different_snapshots_leave_the_rate_alone(tmp_path):
    fit(tmp_path, adam(), BATCHES[:65], Plant(19, 59), recovering())
    assert told(read_run(tmp_path).rewinds) == [(20, 10, 1), (60, 50, 1)]


@pytest.mark.slow
@pytest.mark.parametrize("options", [dict, with_scaler, SETTINGS["accumulation"]])
def test_a_healthy_run_is_bit_identical(tmp_path, options):
    def make():
        return adam(model=GPT(dropout=0.1))

    outcomes = []
    for index, callbacks in enumerate([[], [HStats(recovery=Rewind(every_n_steps=3))]]):
        torch.manual_seed(0)
        made = fit(tmp_path / str(index), make(), BATCHES[:40], *callbacks, val=BATCHES[:1], **options())
        moments = [value for state in made.optimizers[0].state.values() for value in state.values()]
        outcomes.append([*weights(made.lightning_module), *moments, torch.get_rng_state()])
    assert_same_weights(*outcomes)


@pytest.mark.slow
def test_nothing_is_copied_without_recovery(tmp_path, monkeypatch):
    monkeypatch.setattr(copies.Copy, "__init__", copying := Mock())
    module, callback = adam(), HStats()
    fit(tmp_path, module, BATCHES[:55], Plant(52), callback)
    assert not copying.called
    assert "recovery" not in callback.state_dict()
    assert weights(module)[0].isnan().any()


def snapshot_bytes():
    gc.collect()
    return sum(len(block) for each in gc.get_objects() if type(each) is copies.Copy for block in each.blocks)


class AtEnd(L.Callback):
    def __init__(self, measure):
        self.measure = measure

    def on_train_epoch_end(self, trainer, module):
        self.value = self.measure()


@pytest.mark.slow
@pytest.mark.parametrize(("every", "kept"), [(2, 4), (25, 3)])
def test_the_memory_is_as_stated_and_is_released(tmp_path, caplog, every, kept):
    module, meter = adam(), AtEnd(snapshot_bytes)
    fit(tmp_path, module, BATCHES[:110], meter, recovering(every))
    each = sum(3 * weight.nbytes + 4 for weight in module.parameters())  # with two moments and a step count
    assert meter.value == kept * each
    assert f"keeps {kept} of {each / 1e3:.1f} kB each, {kept * each / 1e3:.1f} kB of" in caplog.text
    assert snapshot_bytes() == 0


def test_frozen_weights_are_copied_once_and_still_go_back(tmp_path, caplog):
    def make():
        module = adam()
        module.model.blocks.requires_grad_(False)
        return module

    class Changing(L.Callback):
        """Moves one frozen weight as an average would."""

        def on_before_optimizer_step(self, trainer, module, optimizer):
            module.model.blocks[0].up.bias.data += 0.01

    check_rewind(tmp_path, make, BATCHES[:33], others=lambda: [Changing()])
    module, meter = make(), AtEnd(snapshot_bytes)
    fit(tmp_path / "memory", module, BATCHES[:20], meter, recovering(2))
    once = sum(weight.nbytes for weight in module.parameters() if not weight.requires_grad)
    each = sum(3 * weight.nbytes + 4 for weight in module.parameters() if weight.requires_grad)
    assert meter.value == once + 3 * each + (each - 4 * 5) // 3  # the first snapshot holds no moments
    assert f"one copy of {once / 1e3:.1f} kB of frozen weights, {(4 * each + once) / 1e3:.1f} kB of" in caplog.text


@pytest.mark.parametrize(("free", "steps"), [(10_000, 0), (300_000, 1)])
def test_snapshots_that_will_not_fit_are_refused_at_the_start(tmp_path, monkeypatch, free, steps):
    monkeypatch.setattr(host_memory, "free_bytes", lambda: free)
    with pytest.raises(SetupError, match=r"needs at least [\d.]+ kB of host memory for 4 snapshots"):
        fit(tmp_path, module := adam(), BATCHES[:30], recovering())
    assert len(module.losses) == steps


def test_a_snapshot_that_fails_later_costs_recovery_and_not_the_run(tmp_path, monkeypatch):
    def break_memory(_):
        monkeypatch.setattr(host_memory.HostMemory, "allocate", Mock(side_effect=MemoryError))

    with pytest.warns(HStatsWarning, match="Recovery is disabled.*MemoryError"):
        made = fit(tmp_path, adam(), BATCHES[:25], Plant(5, fault=break_memory), recovering())
    assert (made.global_step, read_run(tmp_path).status) == (25, "finished")


def test_after_max_rewinds_the_best_state_is_restored_and_the_run_stops(tmp_path, caplog):
    module, clean = adam(), adam()
    made = fit(tmp_path / "run", module, BATCHES[:90], Plant(*range(29, 90)), recovering(max_rewinds=3), min_steps=80)
    fit(tmp_path / "clean", clean, BATCHES[:20])
    assert_same_weights(weights(module), weights(clean))
    run = read_run(tmp_path / "run")
    assert told(run.rewinds) == [(30, 20, 1), (35, 20, 0.5), (40, 20, 0.25)]
    assert (made.global_step, run.status, told([run.gave_up])) == (45, "stopped", [(45, 20, 0.25)])
    assert "training stops, since the limit of `max_rewinds=3` is reached" in caplog.text


def test_with_no_good_snapshot_the_run_stops_on_its_first_weights(tmp_path):
    module = adam(loss_fn=lambda model, batch: usual_loss(model, batch) * torch.nan)
    assert fit(tmp_path, module, BATCHES[:30], recovering()).global_step == 5
    assert_same_weights(weights(module), weights(adam()))
    run = read_run(tmp_path)
    assert (run.rewinds, run.gave_up.stop_reason.startswith("no snapshot")) == ([], True)


def test_stop_on_still_stops_but_on_good_weights(tmp_path):
    callback = HStats([SpikeAlerts(every_n_steps=5, stop_on="non_finite")], recovery=Rewind(every_n_steps=10))
    assert fit(tmp_path, module := adam(), BATCHES[:40], Plant(19), callback).global_step == 20
    assert all(weight.isfinite().all() for weight in weights(module))
    assert "stop_on" in read_run(tmp_path).gave_up.stop_reason


def test_a_rewind_is_told_like_an_alert(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("lightning_hstats.outputs.notifier.Notifier.problem", sent := Mock(return_value=None))
    heard = []
    recovery = Rewind(every_n_steps=10, on_rewind=heard.append)
    callback = HStats([SpikeAlerts(every_n_steps=5, notify="json://127.0.0.1")], recovery=recovery)
    fit(tmp_path, adam(), BATCHES[:33], Plant(29), callback)
    assert "HStats rewind: at step 30, back to step 20, after non-finite value at step 29" in caplog.text
    assert "Rewound at step 30 to step 20." in caplog.text
    assert heard == read_run(tmp_path).rewinds
    alert, rewind = map(json.loads, (tmp_path / "alerts.jsonl").read_text().splitlines())
    assert (rewind["kind"], rewind["step"], rewind["to_step"]) == ("rewind", 30, 20)
    assert rewind["alert"]["step"] == alert["step"] == 29
    titles = [call.args[0]["title"] for call in sent.call_args_list if call.args]
    assert "HStats rewind: at step 30, back to step 20" in titles
    assert "hstats_alerts/step_0000030_rewind" in events(tmp_path).Tags()["tensors"]
    assert scalars(tmp_path)["hstats_rewind/steps_undone"] == {29: 10}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Rewind(every_n_steps=0), "every_n_steps"),
        (lambda: Rewind(max_rewinds=-1), "max_rewinds"),
        (lambda: Rewind(lr_factor=0), "lr_factor"),
        (lambda: Rewind(lr_factor=2), "lr_factor"),
        (lambda: Rewind(lr_factor=float("nan")), "lr_factor"),
        (lambda: Rewind(also_restore=["ema"]), "list of modules"),
        (lambda: Rewind(on_rewind=3), "on_rewind"),
        (lambda: HStats(recovery=True), r"must be `Rewind\(...\)`"),
        (lambda: HStats(recovery=Rewind), r"must be `Rewind\(...\)`"),
        (lambda: HStats([JumpNorms()], recovery=Rewind()), r"Add `SpikeAlerts\(\)`"),
    ],
)
def test_bad_arguments_are_refused(make, message):
    with pytest.raises(SetupError, match=message):
        make()


def test_two_callbacks_with_recovery_are_refused(tmp_path):
    with pytest.raises(SetupError, match="Pass it to only one"):
        fit(tmp_path, adam(), BATCHES[:2], recovering(), HStats(name="other", recovery=Rewind()))


def test_a_copy_of_the_callback_during_a_run_holds_no_snapshot(tmp_path):
    sizes = []
    for callback in (recovering(), HStats([SpikeAlerts(every_n_steps=5)])):
        meter = AtEnd(lambda callback=callback: len(pickle.dumps(deepcopy(callback))))
        fit(tmp_path, adam(), BATCHES[:12], callback, meter)
        sizes.append(meter.value)
    assert sizes[0] < sizes[1] + 1000


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_on_a_gpu(tmp_path, precision):
    check_rewind(tmp_path, adam, BATCHES[:36], options=lambda: {"accelerator": "gpu", "precision": precision})
