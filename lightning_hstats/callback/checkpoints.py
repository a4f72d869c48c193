"""Standing between a Trainer and its checkpoints: pending steps are judged first, and a stop costs no good one."""

import inspect
import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import lightning.pytorch as pl

from lightning_hstats.callback.trainer_facts import is_ending, stop
from lightning_hstats.recorder.engine import Engine
from lightning_hstats.wrapping import wrapped_method

_REPLACING = ("_save_topk_checkpoint", "_save_last_checkpoint")  # all that ModelCheckpoint overwrites or removes by


class CheckpointGuard:
    """Wraps the saving methods of one Trainer's objects until `remove`."""

    def __init__(self, trainer: pl.Trainer, engine: Engine, end_batch: Callable[[], None]) -> None:
        """``end_batch`` tells the engine of an update that is in the weights, if it has not heard of that yet."""
        self._trainer, self._engine, self._end_batch = trainer, engine, end_batch
        self._wrappers = ExitStack()
        self._removals: dict[str, tuple[int, Callable[[], None]]] = {}  # by path: the step, and how to remove it
        self._wrap(trainer, "save_checkpoint", self._save)
        for callback in trainer.checkpoint_callbacks:
            for method in _REPLACING:
                if hasattr(callback, method):
                    self._wrap(callback, method, self._replace)
            if engine.context.may_stop and hasattr(callback, "_remove_checkpoint"):
                self._wrap(callback, "_remove_checkpoint", self._remove_later)

    def remove(self) -> None:
        self._wrappers.close()
        self._remove_replaced(self._engine.step + 1)

    def _wrap(self, owner: Any, method: str, around: Callable[..., None]) -> None:
        self._wrappers.enter_context(wrapped_method(owner, method, around))

    def _before_saving(self) -> None:
        # After an exception or in a signal handler, the other ranks may be anywhere.
        if self._trainer.interrupted or _in_signal_handler():
            return
        self._end_batch()
        if is_ending(self._trainer):
            self._engine.finish()  # or the checkpoint would hold a window that the end of training logs too
        self._engine.before_checkpoint()
        if self._engine.should_stop:
            stop(self._trainer)

    def _save(self, save: Callable[..., None], filepath: Any, *args: Any, **kwargs: Any) -> None:
        self._before_saving()
        self._engine.note_checkpoint(path := os.fspath(filepath))
        self._removals.pop(path, None)
        save(filepath, *args, **kwargs)

    def _replace(self, replace: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._before_saving()
        if not self._engine.should_stop:
            self._remove_replaced(self._engine.step)
            replace(*args, **kwargs)

    def _remove_later(self, remove: Callable[..., None], trainer: pl.Trainer, filepath: Any) -> None:
        """No step has run on the weights that were just saved, so the last update may have ruined them unseen."""
        self._removals[os.fspath(filepath)] = (self._engine.step, lambda: remove(trainer, filepath))

    def _remove_replaced(self, before: int) -> None:
        if self._engine.should_stop or self._trainer.interrupted:
            return
        for path, (step, remove) in list(self._removals.items()):
            if step < before:
                del self._removals[path]
                remove()


def _in_signal_handler() -> bool:
    """A handler is the one function that is passed the frame which it interrupted."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_back is not None:
        arguments = inspect.getargvalues(frame)
        if any(arguments.locals.get(name) is frame.f_back for name in arguments.args):
            return True
        frame = frame.f_back
    return False
