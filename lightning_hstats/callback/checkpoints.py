"""Standing between a Trainer and its checkpoints: pending steps are judged first, and trouble costs no good one."""

import inspect
import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import lightning.pytorch as pl

from lightning_hstats.callback import spoiled
from lightning_hstats.callback.trainer_facts import is_ending, stop, validation_loop
from lightning_hstats.errors import WarnOnce
from lightning_hstats.recorder.engine import Engine
from lightning_hstats.wrapping import wrapped_method

_REPLACING = ("_save_topk_checkpoint", "_save_last_checkpoint")  # all that ModelCheckpoint overwrites or removes by


class _Removal(NamedTuple):
    """A replaced checkpoint that is kept until the one after it has proved sound."""

    step: int
    remove: Callable[[], None]
    callback: Any
    score: Any  # None if the callback did not rank it


class CheckpointGuard:
    """Wraps the saving methods of one Trainer's objects until `remove`."""

    def __init__(self, trainer: pl.Trainer, engine: Engine, end_batch: Callable[[], None]) -> None:
        """``end_batch`` tells the engine of an update that is in the weights, if it has not heard of that yet."""
        self._trainer, self._engine, self._end_batch = trainer, engine, end_batch
        self._wrappers = ExitStack()
        self._removals: dict[str, _Removal] = {}  # by path
        self._scores: dict[str, Any] = {}  # of the callback that is saving, as they were before
        self._rewinds, self._is_mending = 0, False  # how many have been followed
        self._stale_step: int | None = None  # at this step, the metrics are those of weights that a rewind has undone
        self._wrap(trainer, "save_checkpoint", self._save)
        for callback in trainer.checkpoint_callbacks:
            for method in _REPLACING:
                if hasattr(callback, method):
                    self._wrap(callback, method, partial(self._replace, callback, method))
            if engine.context.may_stop and hasattr(callback, "_remove_checkpoint"):
                self._wrap(callback, "_remove_checkpoint", partial(self._remove_later, callback))
        if engine.recovery is not None:
            self._wrap(validation_loop(trainer), "run", self._validate)

    def remove(self) -> None:
        self._wrappers.close()
        self._remove_replaced(self._engine.step + 1)

    def follow_rewinds(self) -> None:
        """Replace the checkpoints that a rewind has found spoiled."""
        events = self._engine.recovery.events[self._rewinds :] if self._engine.recovery else []
        if not events or self._trainer.interrupted:
            return
        self._rewinds, self._stale_step, self._is_mending = self._rewinds + len(events), self._engine.step, True
        paths = {path for event in events for path in event.spoiled_checkpoints}
        with WarnOnce().guard("Checkpoints from before a rewind could not be replaced"):
            for callback in self._trainer.checkpoint_callbacks if paths else ():
                if hasattr(callback, "best_k_models"):
                    self._mend(callback, paths)
        self._is_mending = False

    def _mend(self, callback: Any, paths: set[str]) -> None:
        own = {path: removal for path, removal in self._removals.items() if removal.callback is callback}
        ranked = spoiled.forget(callback, paths, {p: each.score for p, each in own.items() if each.score is not None})
        for path in callback.best_k_models:
            self._removals.pop(path, None)
        spoiled.save_again(self._trainer, callback, paths)
        rewritten = {path for _, path in self._engine.context.checkpoints}
        folder = str(callback.dirpath)
        for path in sorted(paths - rewritten - {callback.last_model_path}):
            if path in ranked or path in own or (callback.save_top_k == -1 and path.startswith(folder)):
                self._removals.pop(path, None)
                self._trainer.strategy.remove_checkpoint(path)

    def _validate(self, run: Callable[[], Any]) -> Any:
        """Rewind first, so that checkpoints and early stopping go by the weights that training goes on with."""
        self._engine.judge_pending_steps()
        self.follow_rewinds()
        self._stale_step = None
        if self._engine.should_stop:
            stop(self._trainer)
        return run()

    def _wrap(self, owner: Any, method: str, around: Callable[..., Any]) -> None:
        self._wrappers.enter_context(wrapped_method(owner, method, around))

    def _before_saving(self) -> None:
        # After an exception or in a signal handler, the other ranks may be anywhere.
        if self._trainer.interrupted or _in_signal_handler():
            return
        self._end_batch()
        if is_ending(self._trainer):
            self._engine.finish()  # or the checkpoint would hold a window that the end of training logs too
        self._engine.before_checkpoint()
        self.follow_rewinds()
        if self._engine.should_stop:
            stop(self._trainer)

    def _save(self, save: Callable[..., None], filepath: Any, *args: Any, **kwargs: Any) -> None:
        self._before_saving()
        self._engine.note_checkpoint(path := os.fspath(filepath))
        self._removals.pop(path, None)
        save(filepath, *args, **kwargs)

    def _replace(self, callback: Any, method: str, replace: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._before_saving()
        engine, ranks = self._engine, method == _REPLACING[0] and getattr(callback, "monitor", None) is not None
        if not engine.may_save or (ranks and self._stale_step == engine.step):
            return
        if not self._is_mending:
            self._remove_replaced(min(engine.step, engine.recovery.trusted_until) if engine.recovery else engine.step)
        self._scores = dict(getattr(callback, "best_k_models", {}))
        replace(*args, **kwargs)

    def _remove_later(self, callback: Any, remove: Callable[..., None], trainer: pl.Trainer, filepath: Any) -> None:
        """No step has run on the weights that were just saved, so the last update may have ruined them unseen."""
        path, removal = os.fspath(filepath), partial(remove, trainer, filepath)
        self._removals[path] = _Removal(self._engine.step, removal, callback, self._scores.get(path))

    def _remove_replaced(self, before: int) -> None:
        if self._engine.should_stop or self._trainer.interrupted:
            return
        for path, (step, remove, _, _) in list(self._removals.items()):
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
