"""What is needed of a Trainer beyond its hooks. Its private attributes are read here and nowhere else."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import lightning.pytorch as pl
from torch import nn

from lightning_hstats.callback import older_name

_TENSORBOARD = (pl.loggers.TensorBoardLogger, older_name.TensorBoardLogger)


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


@dataclass(frozen=True)
class Destination:
    directory: str
    file_writer: Any  # the TensorBoard logger's own, if it writes to that directory
    loggers: Sequence[Any]  # the others


def destination(trainer: pl.Trainer, log_dir: str | None) -> Destination:
    """Where rank 0 writes: beside the TensorBoard logger's events, else in a logger's folder, else in a new one."""
    if not trainer.is_global_zero:
        return Destination("", None, ())
    board = next((logger for logger in trainer.loggers if isinstance(logger, _TENSORBOARD)), None)
    if board is not None and log_dir in (None, board.log_dir):
        others = [logger for logger in trainer.loggers if logger is not board]
        return Destination(board.log_dir, board.experiment._get_file_writer(), others)
    own = next(filter(None, (getattr(logger, "log_dir", None) for logger in trainer.loggers)), None)
    fresh = os.path.join(trainer.default_root_dir, "hstats_logs", time.strftime("%Y%m%d-%H%M%S"))
    return Destination(log_dir or (own if isinstance(own, str) else fresh), None, trainer.loggers)
