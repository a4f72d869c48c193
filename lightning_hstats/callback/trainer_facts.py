"""What is needed of a Trainer beyond its hooks. Its private attributes are read here and nowhere else."""

import os
import time
from typing import Any

import lightning.pytorch as pl
from torch import nn

from lightning_hstats.outputs.loggers import is_a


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
    data = getattr(getattr(trainer, "datamodule", None), "hparams", {})
    return {**data, **trainer.lightning_module.hparams, **{f"trainer.{n}": getattr(trainer, n) for n in names}}


def updates_done(trainer: pl.Trainer, saved: dict[str, Any]) -> int:
    """Return how many steps the weights hold when a run starts. ``saved`` is our state from its checkpoint.

    The step of `self.log` is one behind in a checkpoint from the middle of an epoch. `global_step` is not, but under
    manual optimization it counts each optimizer's updates.
    """
    if trainer.lightning_module.automatic_optimization:
        return trainer.global_step
    return int(saved.get("step", trainer.fit_loop.epoch_loop._batches_that_stepped))


def has_trained(trainer: pl.Trainer) -> bool:
    return trainer.fit_loop.epoch_loop.batch_progress.total.ready > 0


def is_batch_done(trainer: pl.Trainer) -> bool:
    """Whether the training step of the latest batch has returned, with its update if it has one."""
    progress: Any = trainer.fit_loop.epoch_loop.batch_progress.current
    return bool(progress.processed == progress.ready)


def is_last_step(trainer: pl.Trainer, batch_idx: int) -> bool:
    """At the start of a batch: whether its step is known to be the last."""
    batches, per_step = trainer.num_training_batches, trainer.accumulate_grad_batches
    ends_epoch = batches != float("inf") and batch_idx // per_step == (batches - 1) // per_step
    return (ends_epoch and _is_last_epoch(trainer)) or trainer.global_step + 1 == trainer.max_steps


def _is_last_epoch(trainer: pl.Trainer) -> bool:
    return trainer.max_epochs not in (None, -1) and trainer.current_epoch + 1 >= (trainer.max_epochs or 0)


def is_accumulating(trainer: pl.Trainer) -> bool:
    return trainer.fit_loop.epoch_loop._should_accumulate()


def is_ending(trainer: pl.Trainer) -> bool:
    """Between batches: whether the one just done was the last."""
    loop = trainer.fit_loop
    last_epoch = _is_last_epoch(trainer)
    return (loop.epoch_loop._is_training_done and (last_epoch or -1 < trainer.max_steps <= trainer.global_step)) or (
        trainer.should_stop and loop._can_stop_early
    )


def stop(trainer: pl.Trainer) -> None:
    """End training after this batch. `should_stop` alone would wait for `min_epochs` and `min_steps`."""
    trainer.should_stop, trainer.fit_loop.min_epochs, trainer.fit_loop.epoch_loop.min_steps = True, 0, None


def validation_loop(trainer: pl.Trainer) -> Any:
    """The loop whose ``run`` validates during a fit."""
    return trainer.fit_loop.epoch_loop.val_loop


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
