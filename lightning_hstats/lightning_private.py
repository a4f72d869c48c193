"""Every private API of Lightning that the package uses, with the Trainer's undocumented loops.

A run first checks that the names in `TRAINER` and `MODEL_CHECKPOINT` exist.
"""

from collections.abc import Collection, Mapping
from contextlib import ExitStack
from typing import Any

FABRIC_CHILD = "_forward_module"  #: where the module that `Fabric.setup` returns keeps the model
#: All the methods by which a `ModelCheckpoint` overwrites or removes a file.
SAVE_TOP_K, SAVE_LAST, REMOVE = "_save_topk_checkpoint", "_save_last_checkpoint", "_remove_checkpoint"

TRAINER = (
    "fit_loop.min_epochs",
    "fit_loop.epoch_loop.min_steps",
    "fit_loop.epoch_loop.val_loop.run",
    "fit_loop.epoch_loop.batch_progress.total.ready",
    "fit_loop.epoch_loop.batch_progress.current.processed",
    "fit_loop.epoch_loop._batches_that_stepped",
    "fit_loop.epoch_loop._should_accumulate",
)
MODEL_CHECKPOINT = (
    SAVE_TOP_K,
    SAVE_LAST,
    REMOVE,
    "_should_remove_checkpoint",
    "_monitor_candidates",
    "_last_global_step_saved",
    "_last_checkpoint_saved",
)


def fabric_scaler(optimizer: Any) -> Any:
    """Return the loss scaler of an optimizer that `Fabric.setup` has wrapped, or None."""
    return getattr(getattr(getattr(optimizer, "_strategy", None), "precision", None), "scaler", None)


def logs_hyperparameters(module: Any) -> bool:
    """Whether a module or a datamodule has called `save_hyperparameters`, and not with ``logger=False``."""
    return bool(module._log_hyperparams)


def batches_that_stepped(trainer: Any) -> int:
    """Return the step of `self.log`."""
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped)


def has_trained(trainer: Any) -> bool:
    return bool(trainer.fit_loop.epoch_loop.batch_progress.total.ready > 0)


def batches_started(trainer: Any) -> int:
    """Return how many training batches of this epoch have started."""
    return int(trainer.fit_loop.epoch_loop.batch_progress.current.ready)


def is_batch_done(trainer: Any) -> bool:
    """Whether the training step of the latest batch has returned, with its update if it has one."""
    return bool(trainer.fit_loop.epoch_loop.batch_progress.current.processed == batches_started(trainer))


def is_accumulating(trainer: Any) -> bool:
    return bool(trainer.fit_loop.epoch_loop._should_accumulate())


def validation_loop(trainer: Any) -> Any:
    """Return the loop whose ``run`` validates during a fit."""
    return trainer.fit_loop.epoch_loop.val_loop


def clear_minimums(trainer: Any, cleanup: ExitStack) -> None:
    """Clear `min_epochs` and `min_steps`, which a Trainer only lets us read, until ``cleanup`` is closed."""
    loop = trainer.fit_loop
    cleanup.callback(setattr, loop, "min_epochs", trainer.min_epochs)
    cleanup.callback(setattr, loop.epoch_loop, "min_steps", trainer.min_steps)
    loop.min_epochs, loop.epoch_loop.min_steps = 0, None


def would_remove(callback: Any, trainer: Any, previous: str, current: str) -> bool:
    """Whether a `ModelCheckpoint` removes ``previous`` when ``current`` replaces it."""
    return bool(callback._should_remove_checkpoint(trainer, previous, current))


def link_to_best(callback: Any, spoiled: Collection[str]) -> bool:
    """If ``save_last="link"`` points to a spoiled checkpoint, point the next link to the best, and return True."""
    if callback.save_last != "link" or not callback.last_model_path or callback._last_checkpoint_saved not in spoiled:
        return False
    callback._last_checkpoint_saved = callback.best_model_path
    return True


def save_out_of_turn(callback: Any, trainer: Any, method: str, metrics: Mapping[str, Any]) -> None:
    """Call `SAVE_TOP_K` or `SAVE_LAST` with some metrics replaced. The callback's own saves at this step follow."""
    step = callback._last_global_step_saved
    getattr(callback, method)(trainer, {**callback._monitor_candidates(trainer), **metrics})
    callback._last_global_step_saved = step
