"""Standing between a Trainer and its checkpoints: pending steps are judged first, and trouble costs no good one."""

import inspect
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import lightning.pytorch as pl

from lightning_hstats.callback.ranking import Ranking, rankings_of
from lightning_hstats.callback.saved_tensors import SavedTensors
from lightning_hstats.callback.trainer_facts import is_ending
from lightning_hstats.callback.trainer_run import TrainerRun
from lightning_hstats.lightning_private import REMOVE, SAVE_LAST, SAVE_TOP_K, validation_loop
from lightning_hstats.wrapping import argument, wrapped_method


class CheckpointGuard:
    """Wraps the saving methods of one Trainer's objects until `remove`. It is the `Saver` of `CheckpointPolicy`."""

    def __init__(self, trainer: pl.Trainer, run: TrainerRun, saved_tensors: SavedTensors) -> None:
        self._saved_tensors = saved_tensors
        engine = run.engine
        self._trainer, self._engine, self._run = trainer, engine, run
        self._policy, self._wrappers = engine.health.checkpoints, ExitStack()
        self._rankings = rankings_of(trainer)
        self._saving: Ranking | None = None  # the callback that is saving now
        self._stale_step: int | None = None  # at this step, the metrics are those of weights that a rewind has undone
        self._policy.keep(str(trainer.ckpt_path))  # as Lightning keeps the one that it resumes from
        self._wrap(trainer, "save_checkpoint", self._save)
        for ranking in self._rankings:
            for method in (SAVE_TOP_K, SAVE_LAST):
                self._wrap(ranking.callback, method, partial(self._replace, ranking, method))
            if engine.context.may_stop:
                self._wrap(ranking.callback, REMOVE, self._remove_later)
        if engine.health.rewinder is not None:
            self._wrap(validation_loop(trainer), "run", self._validate)

    def remove(self) -> None:
        self._wrappers.close()
        self._remove_replaced(run_ends=True)

    def follow_verdict(self) -> None:
        """Do to the checkpoints what the judged steps call for."""
        if self._trainer.interrupted:
            return
        if self._policy.follow_rewinds(self):
            self._stale_step = self._engine.step
        self._remove_replaced()

    def forget(self, spoiled: Sequence[str], first_spoiled: int) -> list[str]:
        own = [path for ranking in self._rankings for path in ranking.forget(spoiled, self._policy.replaced)]
        for ranking in self._rankings:
            for path in ranking.callback.best_k_models:  # some have come back
                self._policy.keep(path)
        return list(dict.fromkeys(own))

    def save_now(self, spoiled: Sequence[str]) -> None:
        self._stale_step = None
        for ranking in self._rankings:
            ranking.save_again(spoiled)

    def _validate(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Rewind first, so that checkpoints and early stopping go by the weights that training goes on with."""
        self._engine.judge_pending_steps()
        self.follow_verdict()
        self._stale_step = None
        self._run.stop_if_due()
        return run(*args, **kwargs)

    def _wrap(self, owner: Any, method: str, around: Callable[..., Any]) -> None:
        self._wrappers.enter_context(wrapped_method(owner, method, around))

    def _before_saving(self) -> None:
        # After an exception or in a signal handler, the other ranks may be anywhere.
        if self._trainer.interrupted or _in_signal_handler():
            return
        self._run.catch_up()
        if is_ending(self._trainer):
            self._engine.finish()  # or the checkpoint would hold a window that the end of training logs too
        self._engine.before_checkpoint()
        self.follow_verdict()
        self._run.stop_if_due()

    def _save(self, save: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        path, saving = _path(argument(args, kwargs, 0, "filepath")), self._saving
        if saving is None:
            self._before_saving()
        elif path is not None and self._engine.context.may_stop:
            # The callback removes these only after the save, and the state that is saved must know of them.
            for replaced in saving.replaced_by(path):
                self._policy.remove_later(replaced, self._engine.step, partial(saving.remove, replaced))
        if path is not None:
            self._engine.note_checkpoint(path)
        try:
            return save(*args, **kwargs)
        finally:
            self._saved_tensors.after_save()

    def _replace(self, ranking: Ranking, method: str, replace: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._before_saving()
        goes_by_metrics = method == SAVE_TOP_K and ranking.callback.monitor is not None
        if not self._engine.may_save or (goes_by_metrics and self._stale_step == self._engine.step):
            return None
        self._saving = ranking
        ranking.remember(self._policy.replaced)
        try:
            return replace(*args, **kwargs)
        finally:
            self._saving = None

    def _remove_later(self, remove: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        path = _path(argument(args, kwargs, 1, "filepath"))
        if path is None:
            return remove(*args, **kwargs)
        self._policy.remove_later(path, self._engine.step, partial(remove, *args, **kwargs))
        return None

    def _remove_replaced(self, *, run_ends: bool = False) -> None:
        if not self._engine.should_stop and not self._trainer.interrupted:
            self._policy.remove_replaced(self._engine.healthy_until, run_ends=run_ends)


def _path(given: Any) -> str | None:
    """A subclass may take something else in a path's place, or choose the path itself."""
    return os.fspath(given) if isinstance(given, str | os.PathLike) else None


def _in_signal_handler() -> bool:
    """A handler is the one function that is passed the frame which it interrupted."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_back is not None:
        arguments = inspect.getargvalues(frame)
        if any(arguments.locals.get(name) is frame.f_back for name in arguments.args):
            return True
        frame = frame.f_back
    return False
