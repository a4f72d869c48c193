"""What is needed of a Trainer beyond its hooks."""

import os
import time
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import lightning
import lightning.pytorch as pl
from torch import nn

from lightning_hstats import lightning_private
from lightning_hstats.errors import SetupError
from lightning_hstats.outputs.loggers import is_a
from lightning_hstats.wrapping import missing_names


def check_trainer(trainer: pl.Trainer) -> None:
    if missing := missing_names(trainer, lightning_private.TRAINER):
        raise SetupError(
            f"`HStats` does not support this Trainer of Lightning {lightning.__version__}, which has no {missing}. "
            "Upgrade lightning-hstats, or pip install 'lightning==2.6.*'."
        )


def log_directory(trainer: pl.Trainer) -> str:
    """Choose where rank 0 writes: the TensorBoard logger's folder, else another logger's, else a new one."""
    if not trainer.is_global_zero:
        return ""
    for logger in sorted(trainer.loggers, key=lambda logger: not is_a(logger, "TensorBoardLogger")):
        folder = getattr(logger, "log_dir", None)
        if folder and isinstance(folder, str):
            return folder
    return os.path.join(trainer.default_root_dir, "hstats_logs", time.strftime("%Y%m%d-%H%M%S"))


def hyperparameters(trainer: pl.Trainer) -> dict[str, Any]:
    """Return the module's and the datamodule's, and the Trainer's settings that change what is learnt."""
    names = ("accumulate_grad_batches", "gradient_clip_val", "max_epochs", "max_steps", "precision", "world_size")
    found: dict[str, Any] = {}
    owners: list[Any] = [getattr(trainer, "datamodule", None), trainer.lightning_module]
    for owner in owners:
        if owner is not None and lightning_private.logs_hyperparameters(owner):
            found.update(owner.hparams)
    return found | {f"trainer.{name}": getattr(trainer, name) for name in names}


def updates_done(trainer: pl.Trainer, saved: dict[str, Any]) -> int:
    """Return how many steps the weights hold when a run starts. ``saved`` is our state from its checkpoint.

    The step of `self.log` is one behind in a checkpoint from the middle of an epoch. `global_step` is not, but under
    manual optimization it counts each optimizer's updates.
    """
    if trainer.lightning_module.automatic_optimization:
        return trainer.global_step
    return int(saved.get("step", lightning_private.batches_that_stepped(trainer)))


def is_last_step(trainer: pl.Trainer, batch_idx: int) -> bool:
    """At the start of a batch: whether its step is known to be the last."""
    batches, per_step = trainer.num_training_batches, trainer.accumulate_grad_batches
    ends_epoch = batches != float("inf") and batch_idx // per_step == (batches - 1) // per_step
    return (ends_epoch and _is_last_epoch(trainer)) or trainer.global_step + 1 == trainer.max_steps


def _is_last_epoch(trainer: pl.Trainer) -> bool:
    return trainer.max_epochs not in (None, -1) and trainer.current_epoch + 1 >= (trainer.max_epochs or 0)


def is_ending(trainer: pl.Trainer) -> bool:
    """Between batches: whether the one just done was the last."""
    ends_epoch = trainer.is_last_batch or lightning_private.batches_started(trainer) == trainer.num_training_batches
    is_done = (ends_epoch and _is_last_epoch(trainer)) or -1 < trainer.max_steps <= trainer.global_step
    return is_done or (trainer.should_stop and _has_met_minimums(trainer))


def stop(trainer: pl.Trainer, cleanup: ExitStack) -> None:
    """End training after this batch. Lightning would wait for `min_epochs` and `min_steps`, so clear them for now."""
    trainer.should_stop = True
    if not _has_met_minimums(trainer):
        lightning_private.clear_minimums(trainer, cleanup)


def _has_met_minimums(trainer: pl.Trainer) -> bool:
    return trainer.current_epoch >= (trainer.min_epochs or 0) and trainer.global_step >= (trainer.min_steps or 0)


def scaler(trainer: pl.Trainer) -> Any:
    return getattr(trainer.precision_plugin, "scaler", None)


def watched_module(trainer: pl.Trainer) -> nn.Module:
    """The LightningModule, inside the first FSDP's wrapper if there is one: that holds its outer parameters."""
    model = trainer.strategy.model
    is_wrapped = type(model).__name__ == "FullyShardedDataParallel"
    return model if model is not None and is_wrapped else trainer.lightning_module


def loader_count(trainer: pl.Trainer) -> int:
    if trainer.sanity_checking:
        return len(trainer.num_sanity_val_batches)
    return len(trainer.num_test_batches if trainer.testing else trainer.num_val_batches)


def training_loaders(trainer: pl.Trainer) -> list[int]:
    """Return the dataloaders of an evaluation whose key in a dict says that they hold training data."""
    loaders = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
    names = loaders if isinstance(loaders, Mapping) else ()
    return [index for index, name in enumerate(names) if "train" in str(name).lower()]
