"""Standing between a Trainer and its checkpoints: pending steps are judged first, and our state is saved with them."""

import inspect
import json
import os
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
from transformers import TrainerState

from lightning_hstats.errors import WarnOnce, warn
from lightning_hstats.model.discovery.nested import tensors_in
from lightning_hstats.outputs.console import say
from lightning_hstats.recorder.engine import Engine
from lightning_hstats.transformers_private import SAVE_CHECKPOINT, current_trial, run_folder
from lightning_hstats.wrapping import argument, wrapped_method

_BEST = ("best_metric", "best_global_step", "best_model_checkpoint")  # in a Trainer's state
_EVALUATIONS = 1000  # whose best score is remembered
_AFRESH = "The logs begin a new run, with a new probe and new alert baselines"


def resumed_checkpoint(trainer: Any, given: Sequence[str]) -> str | None:
    """Return the checkpoint that the Trainer has resumed from: one of ``given``, or its own of that step.

    The Trainer's step shows that it has resumed, so a checkpoint that cannot be found is reported.
    """
    step = trainer.state.global_step
    if step == 0:
        return None
    for folder in (*given, _folder_of_step(trainer, current_trial(trainer))):
        if _was_loaded(folder, trainer.state):
            return folder
    warn(f"The Trainer resumed at step {step:,}, from a checkpoint that could not be found. {_AFRESH}.")
    return None


def _was_loaded(folder: str, state: TrainerState) -> bool:
    """Whether ``state`` came from this checkpoint, and not from another run's of the same step."""
    with suppress(OSError, ValueError):
        saved = TrainerState.load_from_json(os.path.join(folder, "trainer_state.json"))
        # As text, so that NaN equals NaN. An earlier callback may have logged more since.
        has_same_log = json.dumps(saved.log_history) == json.dumps(state.log_history[: len(saved.log_history)])
        return saved.global_step == state.global_step and has_same_log
    return False


def load_state(trainer: Any, checkpoint: str | None, name: str | None) -> dict[str, Any] | None:
    """Return our state from a checkpoint's folder, or say why there is none."""
    if checkpoint is None:
        return None
    path = os.path.join(checkpoint, _file_name(name))
    if not os.path.exists(path):
        if trainer.is_world_process_zero():
            say(f"HStats: {checkpoint} has no {_file_name(name)}. {_AFRESH}.")
        return None
    with WarnOnce().guard(f"{path} could not be read, so the logs begin a new run"):
        return dict(torch.load(path, weights_only=True))
    return None


def saved_tensors(trainer: Any) -> list[torch.Tensor]:
    """Return what `save_model` would write: of a PEFT model, only its adapters."""
    model, peft = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False), sys.modules.get("peft")
    if peft is None or not isinstance(model, peft.PeftModel):
        return list(tensors_in(model.state_dict()).values())
    # To decide about the embedding by itself, PEFT would ask the Hub for the base model's config.
    states = [
        peft.get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
        for name in model.peft_config
    ]
    return list(tensors_in(states).values())


def _folder_of_step(trainer: Any, trial: Any) -> str:
    return os.path.join(run_folder(trainer, trial), f"checkpoint-{trainer.state.global_step}")


def _file_name(name: str | None) -> str:
    return f"hstats_state_{name}.pt" if name else "hstats_state.pt"


class Checkpoints:
    """The checkpoints of one call of `Trainer.train`. It is the `Saver` that `CheckpointPolicy` asks."""

    def __init__(self, trainer: Any, engine: Engine) -> None:
        self._trainer, self._engine, self._warn_once = trainer, engine, WarnOnce()
        self._saved_at: int | None = None  # the step of the latest checkpoint
        self._best_before: deque[tuple[int, dict[str, Any]]] = deque(maxlen=_EVALUATIONS)  # by an evaluation's step
        self._is_out_of_turn = False  # the next save is ours
        self._latest_call: tuple[tuple[Any, ...], dict[str, Any]] = ((), {})  # of `save`

    def before_evaluation(self) -> None:
        state = self._trainer.state
        self._best_before.append((state.global_step, {name: getattr(state, name) for name in _BEST}))

    def follow_verdict(self, control: Any) -> None:
        """Judge the pending steps before the weights are used, and save no ruined ones after a stop."""
        engine, is_used = self._engine, control.should_evaluate or control.should_training_stop
        if control.should_save or (engine.health.rewinder is not None and is_used):
            engine.judge_pending_steps()
        engine.health.checkpoints.follow_rewinds(self)
        if engine.should_stop:
            saves = self._trainer.args.save_strategy != "no" and self._saved_at != self._trainer.state.global_step
            control.should_training_stop, control.should_save = True, saves and engine.may_save

    def save(self, save_checkpoint: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Stands around the Trainer's method that saves a checkpoint."""
        trainer, engine = self._trainer, self._engine
        self._latest_call, trial = (args, kwargs), argument(args, kwargs, 1, "trial", current_trial(trainer))
        is_out_of_turn, self._is_out_of_turn = self._is_out_of_turn or engine.should_stop, False
        folder = _folder_of_step(trainer, trial)
        engine.before_checkpoint()
        if not engine.may_save:
            return None
        engine.note_checkpoint(folder)
        state = engine.state_dict()
        with self._deleting_nothing() if is_out_of_turn else nullcontext():
            result = save_checkpoint(*args, **kwargs)
        self._saved_at = trainer.state.global_step
        with self._warn_once.guard("The HStats state could not be added to a checkpoint"):
            if trainer.args.should_save:
                torch.save(state, os.path.join(folder, _file_name(engine.context.origin.name)))
        return result

    def forget(self, spoiled: Sequence[str], first_spoiled: int) -> list[str]:
        """Take back a best score from after the onset, and return the checkpoints that this Trainer keeps."""
        trainer = self._trainer
        while self._best_before and self._best_before[-1][0] >= first_spoiled:
            vars(trainer.state).update(self._best_before.pop()[1])
        best = trainer.state.best_model_checkpoint
        is_gone = best and trainer.args.should_save and not os.path.isdir(best)  # by `save_total_limit`
        if self._engine.context.ranks.any(bool(is_gone) or best in spoiled)[0]:
            vars(trainer.state).update(dict.fromkeys(_BEST))
        folder = os.path.abspath(run_folder(trainer, current_trial(trainer)))
        return [path for path in spoiled if os.path.dirname(os.path.abspath(path)) == folder]

    def save_now(self, spoiled: Sequence[str]) -> None:
        save = getattr(self._trainer, SAVE_CHECKPOINT)
        args, kwargs = (self._trainer.model_wrapped, current_trial(self._trainer)), dict[str, Any]()
        try:
            inspect.signature(save).bind(*args)
        except TypeError:  # a subclass requires more arguments
            args, kwargs = self._latest_call
        self._is_out_of_turn = True
        save(*args, **kwargs)

    @contextmanager
    def _deleting_nothing(self) -> Iterator[None]:
        limit = self._trainer.args.save_total_limit

        def save_with_own_limit(save_model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            with _total_limit(self._trainer.args, limit):  # it writes the Trainer's arguments into the checkpoint
                return save_model(*args, **kwargs)

        with _total_limit(self._trainer.args, None), wrapped_method(self._trainer, "save_model", save_with_own_limit):
            yield


@contextmanager
def _total_limit(arguments: Any, limit: int | None) -> Iterator[None]:
    before, arguments.save_total_limit = arguments.save_total_limit, limit
    try:
        yield
    finally:
        arguments.save_total_limit = before
