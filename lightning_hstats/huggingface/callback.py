"""`HStatsCallback`: the way in for the Hugging Face Trainer."""

import inspect
import os
import shutil
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from transformers import Trainer, TrainerCallback

from lightning_hstats.distributed import Ranks
from lightning_hstats.errors import SetupError, WarnOnce
from lightning_hstats.health.recovery.settings import Rewind, checked_recovery
from lightning_hstats.model.discovery.options import Options
from lightning_hstats.model.discovery.vocabulary import tokenizer_of
from lightning_hstats.monitors.base import Monitor
from lightning_hstats.recorder import Recorder
from lightning_hstats.recorder.monitor_list import checked_monitors, checked_name
from lightning_hstats.wrapping import wrapped_method

_BEST = ("best_metric", "best_global_step", "best_model_checkpoint")  # in a Trainer's state


class HStatsCallback(TrainerCallback):
    """`HStats` for `transformers.Trainer` and its subclasses: ``Trainer(..., callbacks=[HStatsCallback()])``.

    A Trainer gives its callbacks neither the batch nor the loss, and calls them only after it has clipped the
    gradients. So while it trains, a few of its methods are wrapped.

    Args:
        monitors: As for `HStats`: by default `JumpNorms`, `PositionLoss`, `LayerJSD`, `SpikeAlerts` and `Stability`.
        recovery: A `Rewind`, to go back past an instability. Checkpoints that were saved between its onset and the
            rewind are deleted, and one of the restored weights is saved in their place.
        name: As for `HStats`.
        log_dir: A path or an fsspec URL. By default ``hstats`` in the Trainer's ``output_dir``.
        options: The other arguments of `HStats`. The tokenizer is by default the Trainer's ``processing_class``.

    Example:
        >>> callbacks = [HStatsCallback(recovery=Rewind(), probe="The quick brown fox jumps over the lazy dog.")]
    """

    def __init__(
        self,
        monitors: Sequence[Monitor] | None = None,
        *,
        recovery: Rewind | None = None,
        name: str | None = None,
        log_dir: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        self._monitors, self._name, self._log_dir = checked_monitors(monitors), checked_name(name), log_dir
        self._options, self._recovery = options, checked_recovery(recovery, self._monitors)
        Options(**options)  # refuses a bad one now
        self._run: _TrainerRun | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_run": None}

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.on_train_end(args, state, control)
        if args.n_gpu > 1:
            raise SetupError("`DataParallel` runs the model in several threads at once. Start one process per GPU.")
        trainer, checkpoint = _calling_trainer()
        file_name = f"hstats_state{'_' * bool(self._name)}{self._name}.pt"
        has_state = checkpoint is not None and os.path.exists(saved := os.path.join(checkpoint, file_name))
        processor = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
        tokenizer = tokenizer_of(self._options.get("tokenizer", processor if hasattr(processor, "decode") else None))
        recorder = Recorder(
            trainer.model_wrapped if trainer.is_fsdp_enabled else trainer.model,
            self._monitors,
            log_dir=self._log_dir or os.path.join(args.output_dir, "hstats"),
            name=self._name,
            state=torch.load(saved, weights_only=True) if has_state else None,
            step=state.global_step,
            recovery=self._recovery,
            **self._options | {"tokenizer": tokenizer},
        )
        self._run = _TrainerRun(trainer, recorder, file_name, recovers=self._recovery is not None)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._run is not None:
            self._run.end_step()
            self._run.follow_verdict(control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._run is not None:
            self._run.follow_verdict(control)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        run, self._run = self._run, None
        if run is not None:
            run.resources.close()


class _TrainerRun:
    """Turns one call of `Trainer.train` into a `Recorder`'s calls."""

    def __init__(self, trainer: Any, recorder: Recorder, file_name: str, *, recovers: bool) -> None:
        self._trainer, self._recorder, self._file_name, self._recovers = trainer, recorder, file_name, recovers
        self._saved_at: int | None = None  # the step of the latest checkpoint
        self._rewinds = 0  # that have been followed
        self._best_before: deque[tuple[int, dict[str, Any]]] = deque(maxlen=1000)  # each evaluation, by its step
        self._save_again: Callable[[], None] = lambda: None
        self._end_batch: Callable[[], None] = lambda: None
        self._batches, self._evaluating, self._warn_once = 0, False, WarnOnce()
        self.resources = ExitStack()
        self.resources.enter_context(recorder)
        wrappers: dict[str, Callable[..., Any]] = {
            "training_step": self._train_on,
            "prediction_step": self._predict,
            "evaluation_loop": self._evaluate,
            "_save_checkpoint": self._save,
            "_run_epoch": self._run_epoch,
        }
        for method, around in wrappers.items():
            if hasattr(trainer, method):
                self.resources.enter_context(wrapped_method(trainer, method, around))

    def _run_epoch(self, run_epoch: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._batches = kwargs.get("steps_trained_in_current_epoch", 0) * (
            kwargs.get("epoch") == kwargs.get("epochs_trained")
        )
        with self._closing_on_error():
            return run_epoch(*args, **kwargs)

    def _train_on(self, training_step: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        trainer, recorder, state = self._trainer, self._recorder, self._trainer.state
        with self._closing_on_error():
            place = {"epoch": int(state.epoch or 0), "batch_idx": self._batches}
            recorder.start_batch(inputs, **place, last_step=state.global_step + 1 == state.max_steps)
            self._batches += 1
            loss = training_step(model, inputs, *args, **kwargs)
            # The losses of a step's batches add up to the step's, each weighted by its share of the tokens.
            batches, updates = trainer.current_gradient_accumulation_steps, trainer.accelerator.sync_gradients
            weighted = batches > 1 or trainer.args.world_size > 1
            self._end_batch = partial(recorder.end_batch, loss * batches, accumulating=not updates, weighted=weighted)
            if updates:
                recorder.before_update(trainer.optimizer, trainer.accelerator.scaler)
            else:
                self.end_step()
        return loss

    def end_step(self) -> None:
        with self._closing_on_error():
            self._end_batch()

    def follow_verdict(self, control: Any) -> None:
        """Judge the pending steps before the weights are used, and save no ruined ones after a stop."""
        if control.should_save or (self._recovers and (control.should_evaluate or control.should_training_stop)):
            self._recorder.state_dict()
        with self._warn_once.guard("Checkpoints from before a rewind could not be replaced"):
            self._follow_rewinds()
        if self._recorder.should_stop:
            saves = self._trainer.args.save_strategy != "no" and self._saved_at != self._trainer.state.global_step
            control.should_training_stop, control.should_save = True, saves and self._recorder.may_save

    def _follow_rewinds(self) -> None:
        """Take back a best score from after the onset, and replace the checkpoints that are spoiled."""
        trainer, events = self._trainer, self._recorder.rewinds[self._rewinds :]
        self._rewinds += len(events)
        for event in events:
            first_spoiled = max(event.onset, event.to_step + 1)
            while self._best_before and self._best_before[-1][0] >= first_spoiled:
                vars(trainer.state).update(self._best_before.pop()[1])
            best = trainer.state.best_model_checkpoint
            is_gone = best and trainer.args.should_save and not os.path.isdir(best)  # by `save_total_limit`
            if Ranks(trainer.args.device).any(bool(is_gone))[0]:
                vars(trainer.state).update(dict.fromkeys(_BEST))
            if event.spoiled_checkpoints:
                self._save_again()
            for folder in event.spoiled_checkpoints if trainer.args.should_save else ():
                if os.path.basename(folder) != f"checkpoint-{trainer.state.global_step}":
                    shutil.rmtree(folder, ignore_errors=True)

    def _evaluate(self, evaluation_loop: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        state = self._trainer.state
        self._best_before.append((state.global_step, {name: getattr(state, name) for name in _BEST}))
        prefix = kwargs.get("metric_key_prefix", "eval")
        with self._recorder.evaluation("val" + prefix.removeprefix("eval") if prefix.startswith("eval") else prefix):
            self._evaluating = True
            try:
                return evaluation_loop(*args, **kwargs)
            finally:
                self._evaluating = False

    def _predict(self, prediction_step: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._evaluating:
            return prediction_step(model, inputs, *args, **kwargs)
        self._recorder.start_batch(inputs)
        result = prediction_step(model, inputs, *args, **kwargs)
        self._recorder.end_batch()
        return result

    def _save(self, save_checkpoint: Callable[..., None], model: Any, trial: Any) -> None:
        trainer, self._save_again = self._trainer, partial(self._save, save_checkpoint, model, trial)
        folder = os.path.join(trainer._get_output_dir(trial), f"checkpoint-{trainer.state.global_step}")
        state = self._recorder.state_dict(checkpoint=folder)
        if self._recorder.may_save:
            save_checkpoint(model, trial)
            self._saved_at = trainer.state.global_step
            with self._warn_once.guard("Our state could not be added to a checkpoint"):
                if trainer.args.should_save:
                    torch.save(state, os.path.join(folder, self._file_name))

    @contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        """A Trainer tells no callback of an exception."""
        try:
            yield
        except BaseException as error:
            self.resources.__exit__(type(error), error, error.__traceback__)
            raise


def _calling_trainer() -> tuple[Any, str | None]:
    """Return the Trainer that is calling its callbacks, and the checkpoint that it resumes from. It passes neither."""
    frame = inspect.currentframe()
    while frame is not None and not isinstance(frame.f_locals.get("self"), Trainer):
        frame = frame.f_back
    if frame is None:
        raise SetupError("`HStatsCallback` belongs in the `callbacks` of a `transformers.Trainer`.")
    return frame.f_locals["self"], frame.f_locals.get("resume_from_checkpoint")
