"""Telling the engine only of the updates that happen: a wrapper around an optimizer may ignore `step()`."""

from contextlib import ExitStack
from typing import Any

from torch.optim import Optimizer

from lightning_hstats.model.discovery.optimizers import (
    hides_gradients,
    nested_optimizers,
    scaler_of,
    will_skip_update,
    without_trainer,
)
from lightning_hstats.recorder.engine import Engine


class Updates:
    """The updates of one batch. One that a loss scaler skips counts, since it uses up its gradients."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._hooks = engine, ExitStack()
        self._was_announced = self._has_updated = False

    def announce(self, optimizer: Optimizer, scaler: Any, *, is_late: bool) -> None:
        """The loop is about to call `optimizer.step()`."""
        self._was_announced, scaler = True, scaler or scaler_of(optimizer)
        if will_skip_update(optimizer):
            return

        def update(*_: Any) -> None:
            self._has_updated = True
            self._engine.before_update(optimizer, scaler, is_late=is_late)

        inner = nested_optimizers(optimizer)[-1]
        is_wrapped = inner is not optimizer and inner is not without_trainer(optimizer) and isinstance(inner, Optimizer)
        if is_wrapped and not (is_late or hides_gradients(optimizer) or (scaler is not None and scaler.is_enabled())):
            self._engine.note_gradients(optimizer, scaler)
            self._hooks.enter_context(inner.register_step_pre_hook(update))  # only that shows what the wrapper does
        else:
            update()

    def end_batch(self) -> bool:
        """Return whether all updates that were announced in the batch were skipped."""
        were_skipped = self._was_announced and not self._has_updated
        self.close()
        return were_skipped

    def close(self) -> None:
        self._hooks.close()
        self._was_announced = self._has_updated = False
