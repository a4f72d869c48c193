"""Standing between a Trainer and its checkpoints: pending steps are judged first, and our state is saved with them."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from lightning_hstats.errors import WarnOnce
from lightning_hstats.recorder.engine import Engine

_BEST = ("best_metric", "best_global_step", "best_model_checkpoint")  # in a Trainer's state
_EVALUATIONS = 1000  # whose best score is remembered


def load_state(checkpoint: str | None, name: str | None) -> dict[str, Any] | None:
    """Return our state from a checkpoint's folder, if it holds one."""
    if checkpoint is None or not os.path.exists(os.path.join(checkpoint, _file_name(name))):
        return None
    state: dict[str, Any] = torch.load(os.path.join(checkpoint, _file_name(name)), weights_only=True)
    return state


def _file_name(name: str | None) -> str:
    return f"hstats_state_{name}.pt" if name else "hstats_state.pt"


class Checkpoints:
    """The checkpoints of one call of `Trainer.train`. It is the `Saver` that `CheckpointPolicy` asks."""

    def __init__(self, trainer: Any, engine: Engine) -> None:
        self._trainer, self._engine, self._warn_once = trainer, engine, WarnOnce()
        self._saved_at: int | None = None  # the step of the latest checkpoint
        self._best_before: deque[tuple[int, dict[str, Any]]] = deque(maxlen=_EVALUATIONS)  # by an evaluation's step
        self._is_out_of_turn = False  # the next save is ours

    def before_evaluation(self) -> None:
        state = self._trainer.state
        self._best_before.append((state.global_step, {name: getattr(state, name) for name in _BEST}))

    def follow_verdict(self, control: Any) -> None:
        """Judge the pending steps before the weights are used, and save no ruined ones after a stop."""
        engine, is_used = self._engine, control.should_evaluate or control.should_training_stop
        if control.should_save or (engine.recovery is not None and is_used):
            engine.judge_pending_steps()
        engine.checkpoints.follow_rewinds(self)
        if engine.should_stop:
            saves = self._trainer.args.save_strategy != "no" and self._saved_at != self._trainer.state.global_step
            control.should_training_stop, control.should_save = True, saves and engine.may_save

    def save(self, save_checkpoint: Callable[..., None], model: Any, trial: Any) -> None:
        """Stands around `Trainer._save_checkpoint`."""
        trainer, engine = self._trainer, self._engine
        is_out_of_turn, self._is_out_of_turn = self._is_out_of_turn or engine.should_stop, False
        folder = os.path.join(trainer._get_output_dir(trial), f"checkpoint-{trainer.state.global_step}")
        engine.before_checkpoint()
        if not engine.may_save:
            return
        engine.note_checkpoint(folder)
        state = engine.state_dict()
        with self._deleting_nothing() if is_out_of_turn else nullcontext():
            save_checkpoint(model, trial)
        self._saved_at = trainer.state.global_step
        with self._warn_once.guard("Our state could not be added to a checkpoint"):
            if trainer.args.should_save:
                torch.save(state, os.path.join(folder, _file_name(engine.context.origin.name)))

    def forget(self, spoiled: Sequence[str], first_spoiled: int) -> list[str]:
        """Take back a best score from after the onset, and return the checkpoints that this Trainer keeps."""
        trainer = self._trainer
        while self._best_before and self._best_before[-1][0] >= first_spoiled:
            vars(trainer.state).update(self._best_before.pop()[1])
        best = trainer.state.best_model_checkpoint
        is_gone = best and trainer.args.should_save and not os.path.isdir(best)  # by `save_total_limit`
        if self._engine.context.ranks.any(bool(is_gone) or best in spoiled)[0]:
            vars(trainer.state).update(dict.fromkeys(_BEST))
        folder = os.path.abspath(trainer._get_output_dir(self._trial))
        return [path for path in spoiled if os.path.dirname(os.path.abspath(path)) == folder]

    def save_now(self, spoiled: Sequence[str]) -> None:
        self._is_out_of_turn = True
        self._trainer._save_checkpoint(self._trainer.model_wrapped, self._trial)

    @property
    def _trial(self) -> Any:
        """That of a search for hyperparameters."""
        return getattr(self._trainer, "_trial", None)

    @contextmanager
    def _deleting_nothing(self) -> Iterator[None]:
        args = self._trainer.args
        limit, args.save_total_limit = args.save_total_limit, None
        try:
            yield
        finally:
            args.save_total_limit = limit
