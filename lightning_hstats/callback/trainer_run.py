"""Telling the engine of a Trainer's training batches, each exactly once."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import lightning.pytorch as pl
from torch import Tensor

from lightning_hstats.callback import trainer_facts as facts
from lightning_hstats.lightning_private import is_accumulating, is_batch_done
from lightning_hstats.recorder.engine import Engine
from lightning_hstats.torch_private import loss_scale


class TrainerRun:
    """One call of `fit`."""

    def __init__(self, trainer: pl.Trainer, engine: Engine, cleanup: ExitStack) -> None:
        """``cleanup`` is closed when `fit` ends."""
        self.engine, self._trainer, self._cleanup = engine, trainer, cleanup
        self._in_batch = False
        self._backward_loss: Tensor | None = None  # for a step that does not return its loss

    def start_batch(self, batch: Any, batch_idx: int) -> None:
        self._in_batch, self._backward_loss = True, None
        trainer = self._trainer
        self.engine.start_batch(
            batch, trainer.current_epoch, batch_idx, ends_run=facts.is_last_step(trainer, batch_idx)
        )

    def note_loss(self, loss: Tensor) -> None:
        """Take in a loss that is about to be backpropagated, and so is scaled."""
        if self._backward_loss is None:
            scaler = facts.scaler(self._trainer)
            self._backward_loss = (
                loss.detach() / loss_scale(scaler) if scaler and scaler.is_enabled() else loss.detach()
            )

    def end_batch(self, outputs: Any) -> None:
        if not self._in_batch:
            return
        trainer, self._in_batch = self._trainer, False
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if not isinstance(loss, Tensor):
            loss = self._backward_loss
        if loss is not None and trainer.lightning_module.automatic_optimization and trainer.accumulate_grad_batches > 1:
            loss = loss * trainer.accumulate_grad_batches  # Lightning has divided it
        self.engine.end_batch(loss, accumulating=is_accumulating(trainer))
        self.stop_if_due()

    def stop_if_due(self) -> None:
        if self.engine.should_stop:
            facts.stop(self._trainer, self._cleanup)

    def catch_up(self) -> None:
        """End a batch whose update is done: a hook that runs before ours is saving a checkpoint."""
        if self._has_unreported_batch:
            self.end_batch(None)

    def state_dict(self) -> dict[str, Any]:
        """Return the state. After an exception it may count an update of which the engine has not heard."""
        state = self.engine.state_dict()
        if self._has_unreported_batch and not is_accumulating(self._trainer):
            state["step"] += 1
        return state

    @property
    def _has_unreported_batch(self) -> bool:
        return self._in_batch and is_batch_done(self._trainer)
