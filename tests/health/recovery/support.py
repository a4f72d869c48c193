"""Faults to plant, and the reference: a rewound run equals a clean run that never met the skipped batches."""

import math

import lightning as L
import torch

from lightning_hstats import HStats, Rewind, SpikeAlerts, read_run
from lightning_hstats.model.discovery.sharding import local_part
from tests.support.models import Lit, token_batches
from tests.support.runs import assert_same_weights, fit, weights

BATCHES = token_batches(200, rows=8)


def adam(**options):
    return Lit(**{"lr": 1e-3, "optimizer": torch.optim.AdamW} | options)


def nan(model):
    local_part(model.blocks[1].up.weight.data)[0, 0] = math.nan


def scaled(model):
    local_part(model.blocks[1].down.weight.data).mul_(30)


class Plant(L.Callback):
    """Calls `fault(model)` when one of the `steps` begins, on all ranks or on one."""

    def __init__(self, *steps, fault=nan, rank=None):
        self.steps, self.fault, self.rank = set(steps), fault, rank

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        step = batch_idx // trainer.accumulate_grad_batches if trainer.max_epochs == 1 else trainer.global_step
        if step in self.steps and self.rank in (None, trainer.global_rank):
            self.steps.remove(step)
            self.fault(module.model)


def recovering(every=10, judged=5, **options):
    return HStats([SpikeAlerts(every_n_steps=judged)], recovery=Rewind(every_n_steps=every, **options))


def told(events):
    return [(event.step, event.to_step, event.lr_factor) for event in events]


def check_rewind(directory, make, batches, *, at=29, back=(30, 20), options=dict, others=tuple, **planting):
    """Plant a fault, and compare with a clean run that leaves out the steps which should be undone."""
    module, clean = make(), make()
    made = fit(directory / "run", module, batches, *others(), Plant(at, **planting), recovering(), **options())
    until, since = (step * made.accumulate_grad_batches for step in back)
    fit(directory / "clean", clean, batches[:since] + batches[until:], *others(), **options())
    assert_same_weights(weights(module), weights(clean))
    if made.is_global_zero:
        run = read_run(directory / "run")
        assert (told(run.rewinds), run.status, run.gave_up) == ([(*back, 1.0)], "finished", None)
        assert [event.alert for event in run.rewinds] == run.alerts
    return module, clean
