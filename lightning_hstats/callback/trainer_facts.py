"""What is needed of a Trainer beyond its hooks. Its private attributes are read here and nowhere else."""

from typing import Any

import lightning.pytorch as pl
from torch import nn


def logger_step(trainer: pl.Trainer) -> int:
    """The step of `self.log`. `global_step` counts each optimizer's updates, so it doubles with two."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def is_accumulating(trainer: pl.Trainer) -> bool:
    return trainer.fit_loop.epoch_loop._should_accumulate()


def is_ending(trainer: pl.Trainer) -> bool:
    """Between batches: whether the one just done was the last."""
    loop = trainer.fit_loop
    last_epoch = trainer.max_epochs not in (None, -1) and trainer.current_epoch + 1 >= (trainer.max_epochs or 0)
    return (loop.epoch_loop._is_training_done and (last_epoch or -1 < trainer.max_steps <= trainer.global_step)) or (
        trainer.should_stop and loop._can_stop_early
    )


def stop(trainer: pl.Trainer) -> None:
    """End training after this batch. `should_stop` alone would wait for `min_epochs` and `min_steps`."""
    trainer.should_stop, trainer.fit_loop.min_epochs, trainer.fit_loop.epoch_loop.min_steps = True, 0, None


def scaler(trainer: pl.Trainer) -> Any:
    return getattr(trainer.precision_plugin, "scaler", None)


def watched_module(trainer: pl.Trainer) -> nn.Module:
    """The LightningModule, inside the first FSDP's wrapper if there is one: that holds its outer parameters."""
    model = trainer.strategy.model
    return model if model is not None and "_fsdp_wrapped_module" in model._modules else trainer.lightning_module


def loader_count(trainer: pl.Trainer) -> int:
    sanity = trainer.sanity_checking
    batches = trainer.num_sanity_val_batches if sanity else trainer.num_test_batches if trainer.testing else None
    return len(trainer.num_val_batches if batches is None else batches)
