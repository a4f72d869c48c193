"""Standing between a Trainer and its checkpoints: pending steps are judged first, and trouble costs no good one."""

import inspect
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import lightning.pytorch as pl

from lightning_hstats.callback.ranking import Ranking
from lightning_hstats.callback.trainer_facts import is_ending, stop, validation_loop
from lightning_hstats.recorder.engine import Engine
from lightning_hstats.wrapping import wrapped_method

_TOP_K, _LAST = "_save_topk_checkpoint", "_save_last_checkpoint"  # all that ModelCheckpoint overwrites or removes by


class CheckpointGuard:
    """Wraps the saving methods of one Trainer's objects until `remove`. It is the `Saver` of `CheckpointPolicy`."""

    def __init__(self, trainer: pl.Trainer, engine: Engine, end_batch: Callable[[], None]) -> None:
        """``end_batch`` tells the engine of an update that is in the weights, if it does not know of that yet."""
        self._trainer, self._engine, self._end_batch = trainer, engine, end_batch
        self._policy, self._wrappers = engine.checkpoints, ExitStack()
        self._rankings = [Ranking(trainer, each) for each in trainer.checkpoint_callbacks if Ranking.serves(each)]
        self._saving: Ranking | None = None  # the callback that is saving now
        self._stale_step: int | None = None  # at this step, the metrics are those of weights that a rewind has undone
        self._policy.keep(str(trainer.ckpt_path))  # as Lightning keeps the one that it resumes from
        self._wrap(trainer, "save_checkpoint", self._save)
        for callback in trainer.checkpoint_callbacks:
            for method in (_TOP_K, _LAST):
                if hasattr(callback, method):
                    self._wrap(callback, method, partial(self._replace, callback, method))
        if engine.context.may_stop:
            for ranking in self._rankings:
                self._wrap(ranking.callback, "_remove_checkpoint", partial(self._remove_later, ranking))
        if engine.recovery is not None:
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

    def _validate(self, run: Callable[[], Any]) -> Any:
        """Rewind first, so that checkpoints and early stopping go by the weights that training goes on with."""
        self._engine.judge_pending_steps()
        self.follow_verdict()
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
        self.follow_verdict()
        if self._engine.should_stop:
            stop(self._trainer)

    def _save(self, save: Callable[..., None], filepath: Any, *args: Any, **kwargs: Any) -> None:
        path, saving = os.fspath(filepath), self._saving
        if saving is None:
            self._before_saving()
        elif self._engine.context.may_stop:
            # The callback removes these only after the save, and the state that is saved must know of them.
            for replaced in saving.replaced_by(path):
                self._policy.remove_later(replaced, self._engine.step, partial(saving.remove, replaced))
        self._engine.note_checkpoint(path)
        save(filepath, *args, **kwargs)

    def _replace(self, callback: Any, method: str, replace: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._before_saving()
        goes_by_metrics = method == _TOP_K and getattr(callback, "monitor", None) is not None
        if not self._engine.may_save or (goes_by_metrics and self._stale_step == self._engine.step):
            return
        self._saving = next((ranking for ranking in self._rankings if ranking.callback is callback), None)
        if self._saving is not None:
            self._saving.remember(self._policy.replaced)
        try:
            replace(*args, **kwargs)
        finally:
            self._saving = None

    def _remove_later(self, ranking: Ranking, _: Callable[..., None], _trainer: pl.Trainer, filepath: Any) -> None:
        path = os.fspath(filepath)
        self._policy.remove_later(path, self._engine.step, partial(ranking.remove, path))

    def _remove_replaced(self, *, run_ends: bool = False) -> None:
        if not self._engine.should_stop and not self._trainer.interrupted:
            self._policy.remove_replaced(self._engine.healthy_until, run_ends=run_ends)


def _in_signal_handler() -> bool:
    """A handler is the one function that is passed the frame which it interrupted."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_back is not None:
        arguments = inspect.getargvalues(frame)
        if any(arguments.locals.get(name) is frame.f_back for name in arguments.args):
            return True
        frame = frame.f_back
    return False
