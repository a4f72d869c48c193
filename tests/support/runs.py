"""Running a real Trainer, and reading what it wrote."""

import lightning as L
import numpy as np
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader

from lightning_hstats import JumpNorms, LayerJSD, PositionLoss, SpikeAlerts


def loader(batches):
    """Ready-made batches, in order."""
    return DataLoader(batches, batch_size=None, collate_fn=_as_it_is)


def _as_it_is(batch):
    return batch


def trainer(directory, *callbacks, **options):
    """A quiet CPU Trainer that logs straight into `directory`. On ranks, pass `devices` and `strategy`."""
    defaults = {
        "accelerator": "cpu",
        "devices": 1,
        "max_epochs": 1,
        "logger": TensorBoardLogger(directory, name="", version="", default_hp_metric=False),
        "default_root_dir": directory,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "use_distributed_sampler": False,
        "num_sanity_val_steps": 0,
        "log_every_n_steps": 1,
    }
    return L.Trainer(callbacks=list(callbacks), **defaults | options)


def fit(directory, module, batches, *callbacks, val=None, ckpt_path=None, **options):
    """Train on a list of batches, and return the Trainer."""
    made = trainer(directory, *callbacks, **{"limit_val_batches": 1.0 if val else 0} | options)
    made.fit(module, loader(batches), val and loader(val), ckpt_path=ckpt_path, weights_only=ckpt_path and True)
    return made


def monitors(every=2, boundary_ids=(1, 2, 3, 4, 5, 6)):
    """The default monitors, on a short period."""
    return [
        JumpNorms(every_n_steps=every, boundary_ids=boundary_ids),
        PositionLoss(every_n_steps=every),
        LayerJSD(every_n_steps=every),
        SpikeAlerts(every_n_steps=every),
    ]


def events(directory):
    """What stock TensorBoard finds in `directory`."""
    return EventAccumulator(str(directory), size_guidance={"scalars": 0, "images": 0, "histograms": 0}).Reload()


def scalars(directory):
    """`{tag: {step: value}}`, as stock TensorBoard reads it."""
    found = events(directory)
    return {tag: {event.step: event.value for event in found.Scalars(tag)} for tag in found.Tags()["scalars"]}


def assert_same_scalars(actual, expected, rtol=1e-4):
    """Two directories hold the same statistics at the same steps: counts exactly, quantiles to a bin."""
    actual, expected = (
        {tag: values for tag, values in scalars(each).items() if tag.startswith("hstats") and "_cost/" not in tag}
        for each in (actual, expected)
    )
    assert expected
    assert actual.keys() == expected.keys()
    for tag, values in expected.items():
        assert list(actual[tag]) == list(values), tag
        binned = tag.endswith(("p50", "p99")) or tag.startswith("hstats_norm/layer")
        tolerance = 0 if tag.endswith(("count", "tokens")) else max(rtol, 0.02) if binned else rtol
        np.testing.assert_allclose(
            list(actual[tag].values()), list(values.values()), rtol=tolerance, atol=tolerance and 1e-5, err_msg=tag
        )


def weights(module):
    """A whole copy of each parameter, also of a sharded model."""
    return [(p.full_tensor() if hasattr(p, "full_tensor") else p).detach().clone() for p in module.parameters()]


def assert_same_weights(first, second):
    assert len(first) == len(second)
    assert all(torch.equal(a, b) for a, b in zip(first, second, strict=True))
