"""The factor on the learning rate, under every kind of schedule and across a resume."""

from functools import partial

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.optim import lr_scheduler as schedulers

from lightning_hstats import Recorder, Rewind, SpikeAlerts, read_run
from tests.health.recovery.support import BATCHES, Plant, nan, recovering, told
from tests.support.models import GPT, Lit, usual_loss
from tests.support.runs import fit

pytestmark = pytest.mark.slow

SCHEDULES = {
    "constant": partial(schedulers.ConstantLR, factor=1.0),
    "lambda": partial(schedulers.LambdaLR, lr_lambda=lambda step: (1 + step) ** -0.5 * (1 if step < 23 else 0.1)),
    "cosine": partial(schedulers.CosineAnnealingLR, T_max=45, eta_min=3e-4),
    "steps": partial(schedulers.StepLR, step_size=9, gamma=0.5),
    "one cycle": partial(schedulers.OneCycleLR, max_lr=2e-3, total_steps=50),
    "sequential": lambda optimizer: schedulers.SequentialLR(
        optimizer, [schedulers.LinearLR(optimizer, total_iters=28), schedulers.ExponentialLR(optimizer, 0.97)], [28]
    ),
}
FAULTS, FACTORS = (19, 22, 27), np.repeat([1, 0.5, 0.25], [25, 5, 10])


class Noting(torch.optim.Optimizer):
    """Gradient descent in two groups, which notes the rates that each update used."""

    def __init__(self, model, lr=1e-3):
        body = [weight for weight in model.parameters() if weight is not model.head.weight]
        super().__init__([{"params": body}, {"params": [model.head.weight], "lr": lr / 4}], {"lr": lr, "momentum": 0})
        self.used = []

    def step(self, closure=None):
        loss = closure and closure()
        self.used.append([float(group["lr"]) for group in self.param_groups])
        for group in self.param_groups:
            for weight in group["params"]:
                weight.data -= group["lr"] * weight.grad
        return loss


class Scheduled(Lit):
    def __init__(self, schedule, **config):
        super().__init__()
        self.schedule, self.config = schedule, {"interval": "step"} | config

    def training_step(self, batch, batch_idx):
        self.log("level", 1.0)
        return super().training_step(batch, batch_idx)

    def configure_optimizers(self):
        optimizer = Noting(self.model)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": self.schedule(optimizer), **self.config}}


class Seen(L.Callback):
    """The rates between updates."""

    def __init__(self):
        self.rates = []

    def on_train_batch_start(self, trainer, *_):
        self.rates.append([group["lr"] for group in trainer.optimizers[0].param_groups])


def used(directory, module, *callbacks, batches=BATCHES[:40], **options):
    return np.array(fit(directory, module, batches, *callbacks, **options).optimizers[0].used)


@pytest.mark.parametrize("name", SCHEDULES)
def test_updates_use_the_factor_and_schedulers_never_meet_it(tmp_path, name):
    rates = used(tmp_path / "run", Scheduled(SCHEDULES[name]), seen := Seen(), Plant(*FAULTS), recovering())
    scheduled = used(tmp_path, Scheduled(SCHEDULES[name]))
    np.testing.assert_allclose(rates, scheduled * FACTORS[:, None], rtol=1e-12)
    assert seen.rates == scheduled.tolist()
    stored = np.concatenate([each.per_step["learning_rate"] for each in read_run(tmp_path / "run").signals])
    np.testing.assert_allclose(stored, rates.max(1), rtol=1e-6)


def test_a_rate_that_the_training_step_sets_is_cut_and_kept(tmp_path):
    class Setting(Scheduled):
        def training_step(self, batch, batch_idx):
            decayed_by_hand(self.trainer.optimizers[0], batch_idx)
            return super().training_step(batch, batch_idx)

    rates = used(tmp_path / "run", Setting(SCHEDULES["constant"]), Plant(*FAULTS), recovering())
    np.testing.assert_allclose(rates, used(tmp_path, Setting(SCHEDULES["constant"])) * FACTORS[:, None], rtol=1e-12)


def test_a_scheduler_that_acts_on_a_plateau(tmp_path):
    def make():
        return Scheduled(partial(schedulers.ReduceLROnPlateau, factor=0.3, patience=31), monitor="level")

    rates = used(tmp_path / "run", make(), Plant(*FAULTS), recovering())
    assert rates[-1, 0] < rates[31, 0]
    np.testing.assert_allclose(rates, used(tmp_path, make()) * FACTORS[:, None], rtol=1e-12)


@pytest.mark.parametrize("name", ["constant", "lambda", "cosine"])
@pytest.mark.parametrize("saved_at", [25, 30, 35])
def test_a_resume_keeps_the_factor_and_the_count(tmp_path, name, saved_at):
    saving = ModelCheckpoint(tmp_path / "saved", "{step}", every_n_train_steps=5, save_top_k=-1)
    options = {"batches": BATCHES[:5], "max_epochs": 8, "enable_checkpointing": True}
    module, path = Scheduled(SCHEDULES[name]), tmp_path / f"saved/step={saved_at}.ckpt"
    first = used(tmp_path / "run", module, Plant(19, 22), recovering(), saving, **options)
    resumed = used(tmp_path / "run", Scheduled(SCHEDULES[name]), callback := recovering(), ckpt_path=path, **options)
    np.testing.assert_allclose(resumed, first[saved_at:], rtol=1e-12)
    run = read_run(tmp_path / "run")
    assert told(run.rewinds) == [(20, 10, 1), (25, 10, 0.5)]
    assert [alert.step for alert in run.alerts] == [19, 22]
    assert callback.state_dict()["recovery"]["rewinds"] == 2


def by_hand(optimizer, step):
    for group in optimizer.param_groups:
        group["lr"] = 1e-3 if step < 37 else 1e-4


def decayed_by_hand(optimizer, step):
    for group in optimizer.param_groups:
        group["lr"] *= 0.98


def loop(directory, schedule, where, *, faults=(), lr=1e-3, resume_at=None):
    """Return the rates of 40 steps. The schedule is followed at one place in a step, or after each epoch."""
    model = GPT()
    optimizer = Noting(model, lr)
    scheduler = SCHEDULES[schedule](optimizer) if isinstance(schedule, str) else None

    def follow(place):
        if place == where:
            scheduler.step() if scheduler else schedule(optimizer, step)

    def start(state=None):
        recovery = Rewind(every_n_steps=10)
        return Recorder(model, [SpikeAlerts(every_n_steps=5)], log_dir=directory, recovery=recovery, state=state)

    recorder = start()
    for step, batch in enumerate(BATCHES[:40]):
        if step == resume_at:
            state = recorder.state_dict()
            recorder.close()
            recorder = start(state)
        if step in faults:
            nan(model)
        follow("first")
        recorder.start_batch(batch)
        (loss := usual_loss(model, batch)).backward()
        recorder.before_update(optimizer)
        optimizer.step()
        optimizer.zero_grad()
        follow("after the update")
        recorder.end_batch(loss)
        follow("last")
        if step % 7 == 6:
            follow("each epoch")
    recorder.close()
    assert not optimizer._optimizer_step_pre_hooks | optimizer._optimizer_step_post_hooks
    return np.array(optimizer.used)


@pytest.mark.parametrize(
    ("schedule", "where"),
    [
        *[(name, where) for name in ("lambda", "cosine", "sequential") for where in ("after the update", "last")],
        *[(name, "each epoch") for name in ("lambda", "sequential", "steps")],
        *[(rule, where) for rule in (by_hand, decayed_by_hand) for where in ("first", "after the update")],
    ],
)
def test_a_plain_loop_keeps_the_factor_wherever_it_sets_the_rate(tmp_path, schedule, where):
    rates = loop(tmp_path / "run", schedule, where, faults=FAULTS, resume_at=32)
    np.testing.assert_allclose(rates, loop(tmp_path, schedule, where) * FACTORS[:, None], rtol=1e-12)
    assert {alert.kind for alert in read_run(tmp_path / "run").alerts} == {"non_finite"}


def test_a_rate_that_is_a_tensor(tmp_path):
    rates = loop(tmp_path / "run", "cosine", "after the update", faults=FAULTS, lr=torch.tensor(1e-3))
    np.testing.assert_allclose(rates, loop(tmp_path, "cosine", "last") * FACTORS[:, None], rtol=1e-4)
