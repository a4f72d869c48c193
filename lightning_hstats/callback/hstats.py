"""`HStats`, the one callback."""

import os
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import lightning.pytorch as pl
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_hstats.callback import older_name
from lightning_hstats.callback import trainer_facts as facts
from lightning_hstats.callback.checkpoints import CheckpointGuard
from lightning_hstats.callback.saved_tensors import SavedTensors
from lightning_hstats.callback.trainer_run import TrainerRun
from lightning_hstats.errors import SetupError
from lightning_hstats.health.recovery.settings import Rewind
from lightning_hstats.lightning_private import has_trained
from lightning_hstats.model.discovery.options import Options
from lightning_hstats.model.discovery.tokens import Tokens
from lightning_hstats.model.discovery.vocabulary import tokenizer_of
from lightning_hstats.monitors.base import Monitor
from lightning_hstats.recorder.engine import Engine
from lightning_hstats.recorder.inspector import Inspector
from lightning_hstats.recorder.run_info import RunInfo
from lightning_hstats.recorder.settings import Settings
from lightning_hstats.recorder.state import readable, shareable


class HStats(pl.Callback, older_name.Callback):  # type: ignore[misc]
    """Monitors a language model's training: checks for mistakes, alerts on instabilities, and logs diagnostics.

    The arguments from ``model`` onwards are overrides. Pass them only if automatic detection fails.

    Args:
        monitors: A list that replaces the default monitors: `JumpNorms`, `PositionLoss`, `LayerJSD`, `SpikeAlerts`,
            `Stability`, `Checks` and `DataLoss`.
        extra: Additional monitors. Each replaces any monitor of the same class.
        every_n_steps: The logging interval of the default monitors, except for `SpikeAlerts` and `Checks`. A value
            above 50 does not shorten the interval of `LayerJSD`. Monitors that you pass keep their own interval.
        recovery: A `Rewind`, to roll back automatically after a NaN or a lasting instability.
        probe: The fixed batch on which step jumps, JSD and attention logits are measured. Pass a batch shaped like a
            training batch, or one or more strings, which need a tokenizer. By default, it is about 256 tokens of
            validation data if that is available before training, and otherwise of the first training batch. Pass False
            to run no extra passes.
        tokenizer: Any object with ``decode(ids)``. By default, the module's or the datamodule's ``tokenizer``.
        name: A prefix that separates the tags and the state of two instances.
        log_dir: A path or an fsspec URL. By default, the logger's directory.
        share_text: Whether W&B, MLflow and other trackers may receive training text. By default, their figures show
            positions instead of tokens.
        model: The dotted path of the model to monitor, if the module contains several.
        blocks: The path of the list of transformer blocks, or a list of their paths.
        final_norm: The path of the norm after the last block.
        head: The path of the language head.
        batch_fn: A function that converts a batch to `Tokens`.
        forward_fn: ``forward_fn(module, tokens)`` returns the logits for the probe's `Tokens`.
        readout_fn: ``readout_fn(module, states)`` returns the logits for the last block's ``[batch, time, width]``
            hidden states. Pass it if the final norm and the head alone do not produce them.
        pad_id: The pad token. Without a mask, its leading and trailing runs count as padding. By default, the
            tokenizer's.
        document_end_id: The token after which a new document starts.

    Example:
        >>> from lightning_hstats import LayerJSD, SpikeAlerts, Stability
        >>> callbacks = [HStats()]  # for `Trainer(callbacks=callbacks)`
        >>> callbacks = [HStats(extra=[LayerJSD(every_n_steps=20)])]  # the defaults, with one of them changed
        >>> callbacks = [HStats([Stability(), SpikeAlerts()], recovery=Rewind(every_n_steps=50))]
    """

    def __init__(
        self,
        monitors: Sequence[Monitor] | None = None,
        *,
        extra: Sequence[Monitor] = (),
        every_n_steps: int | None = None,
        recovery: Rewind | None = None,
        probe: Any = None,
        tokenizer: Any = None,
        name: str | None = None,
        log_dir: str | os.PathLike[str] | None = None,
        share_text: bool = False,
        model: str | None = None,
        blocks: str | Sequence[str] | None = None,
        final_norm: str | None = None,
        head: str | None = None,
        batch_fn: Callable[[Any], Tokens] | None = None,
        forward_fn: Callable[[nn.Module, Tokens], Tensor] | None = None,
        readout_fn: Callable[[nn.Module, Tensor], Tensor] | None = None,
        pad_id: int | None = None,
        document_end_id: int | None = None,
    ) -> None:
        self._log_dir = None if log_dir is None else os.fspath(log_dir)
        options = Options(
            probe=probe,
            tokenizer=tokenizer,
            model=model,
            blocks=blocks,
            final_norm=final_norm,
            head=head,
            batch_fn=batch_fn,
            forward_fn=forward_fn,
            readout_fn=readout_fn,
            pad_id=pad_id,
            document_end_id=document_end_id,
        )
        self._settings = Settings(
            monitors=monitors,
            extra=extra,
            every_n_steps=every_n_steps,
            name=name,
            recovery=recovery,
            share_text=share_text,
            options=options,
        )
        self._state: dict[str, Any] = {}
        self._before_load: dict[str, Any] | None = None  # the state that a checkpoint's has just replaced
        self._run: TrainerRun | None = None
        self._inspector: Inspector | None = None  # in place of `_run`, outside a fit
        self._guard: CheckpointGuard | None = None
        self._saved_tensors = SavedTensors()
        self._cleanup = ExitStack()  # what outlives the engine: checkpoints are still saved after training ends

    def __getstate__(self) -> dict[str, Any]:
        """A copy made during a run, as with a model that is saved whole, takes no part in that run."""
        return vars(self) | {
            "_run": None,
            "_inspector": None,
            "_guard": None,
            "_cleanup": ExitStack(),
            "_saved_tensors": SavedTensors(),
        }

    @property
    def state_key(self) -> str:
        return f"HStats[{self._settings.name}]" if self._settings.name else "HStats"

    def state_dict(self) -> dict[str, Any]:
        return shareable(self._state) if self._run is None else self._run.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._before_load, self._state = self._state, readable(state_dict)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        facts.check_trainer(trainer)

    def on_sanity_check_start(self, trainer: Any, pl_module: Any) -> None:
        self._open(trainer)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._open(trainer)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._open(trainer).start_batch(batch, batch_idx)

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Tensor) -> None:
        if self._run is not None:
            self._run.note_loss(loss)

    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        if self._run is not None and not pl_module.automatic_optimization:  # such a step clips before its update
            for optimizer in trainer.optimizers:
                self._run.engine.note_gradients(optimizer, facts.scaler(trainer))

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Optimizer) -> None:
        if self._run is not None and trainer.training:
            self._run.engine.before_update(optimizer, facts.scaler(trainer))

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._open(trainer).end_batch(outputs)
        if self._guard is not None:
            self._guard.follow_verdict()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._close(trainer)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        split = "test" if trainer.testing else "val"
        self._evaluator(trainer).start_evaluation(split, facts.loader_count(trainer), facts.training_loaders(trainer))

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._evaluator(trainer).start_evaluation_batch(batch, trainer.current_epoch, batch_idx, dataloader_idx)

    def on_validation_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._evaluator(trainer).end_evaluation_batch()

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._inspector is not None:
            self._inspector.end_evaluation()
            self._close(trainer)
        else:
            self._open(trainer).engine.end_evaluation(logged=not trainer.sanity_checking)

    on_test_start = on_validation_start
    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end
    on_test_end = on_validation_end

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._guard is not None:
            self._saved_tensors.before_save(checkpoint)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._close(trainer, exception)
        self._cleanup.close()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._close(trainer)  # a fit with nothing left to train ends without `on_train_end`
        self._cleanup.close()

    def _open(self, trainer: pl.Trainer) -> TrainerRun:
        """Not before the first use: only then is the model built and wrapped, and the Tuner done."""
        if self._run is not None:
            return self._run
        was_loaded, self._before_load = self._before_load is not None, None
        if not was_loaded and self._state.get("step", 0) != facts.updates_done(trainer, {}):
            self._state = {}  # left by another run
        info = self._run_info(trainer, facts.updates_done(trainer, self._state))
        if self._settings.recovery and any(isinstance(c, HStats) and c._settings.recovery for c in info.callbacks):
            raise SetupError("Two HStats callbacks have `recovery`, and would undo each other. Pass it to only one.")
        engine = Engine(facts.watched_module(trainer), self._settings_for(trainer), info)
        self._run = TrainerRun(trainer, engine, self._cleanup)
        self._guard = CheckpointGuard(trainer, self._run, self._saved_tensors)
        self._cleanup.callback(self._guard.remove)
        return self._run

    def _evaluator(self, trainer: pl.Trainer) -> Engine | Inspector:
        if trainer.state.fn == "fit":
            return self._open(trainer).engine
        if self._inspector is None:
            before, self._before_load = self._before_load, None
            if before and before.get("run_id") == self._state.get("run_id"):
                self._state = before  # an older checkpoint is only evaluated, and training may go on
            # A Trainer that has not trained is at step 0, whichever checkpoint it evaluates.
            info = self._run_info(trainer, facts.updates_done(trainer, self._state) or self._state.get("step", 0))
            info = replace(info, inspects=not has_trained(trainer))
            self._inspector = Inspector(facts.watched_module(trainer), self._settings_for(trainer), info, strict=False)
        return self._inspector

    def _settings_for(self, trainer: pl.Trainer) -> Settings:
        options = self._settings.options
        tokenizer = tokenizer_of(options.tokenizer, trainer.lightning_module, getattr(trainer, "datamodule", None))
        return replace(self._settings, options=replace(options, tokenizer=tokenizer))

    def _run_info(self, trainer: Any, step: int) -> RunInfo:
        log_dir = self._log_dir
        if trainer.fast_dev_run and log_dir is None:
            log_dir = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="hstats-dry-run-"))
        return RunInfo(
            log_dir=log_dir or facts.log_directory(trainer),
            is_kept=log_dir == self._log_dir,
            loggers=trainer.loggers,
            hyperparameters=partial(facts.hyperparameters, trainer),
            saved=self._state,
            checkpoint=trainer.ckpt_path,
            stage=trainer.state.fn.value,
            step=step,
            device=trainer.strategy.root_device,
            optimizers=trainer.optimizers,
            saved_tensors=partial(self._saved_tensors.of, trainer.lightning_module),
            dry_run=bool(trainer.fast_dev_run),
            callbacks=[callback for callback in trainer.callbacks if callback is not self],
        )

    def _close(self, trainer: pl.Trainer, error: BaseException | None = None) -> None:
        run, inspector, guard = self._run, self._inspector, self._guard
        self._run = self._inspector = self._guard = None
        if inspector is not None:
            inspector.close(error)
            left = inspector.state_dict()  # an evaluation leaves the state of training as it was
            self._state = left | self._state | {"probe": left["probe"]}
        if run is not None:
            run.engine.close(error, stopped=trainer.should_stop)
            self._state = run.state_dict()
        if guard is not None and error is None:
            guard.follow_verdict()
