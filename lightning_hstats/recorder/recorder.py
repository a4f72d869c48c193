"""`Recorder`: the way in for Fabric and plain PyTorch loops."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_hstats.health.recovery.settings import Rewind, checked_recovery
from lightning_hstats.model.discovery.options import Options
from lightning_hstats.monitors.base import Monitor
from lightning_hstats.recorder.engine import Engine
from lightning_hstats.recorder.monitor_list import checked_monitors, checked_name
from lightning_hstats.recorder.setup import Host
from lightning_hstats.recorder.state import readable
from lightning_hstats.records.rewinds import RewindEvent


class Recorder:
    """Watches ``module`` from now until `close`. Every rank makes the same calls.

    Args:
        module: the model, wrapped or not.
        monitors: as for `HStats`: by default `JumpNorms`, `PositionLoss`, `LayerJSD`, `SpikeAlerts` and `Stability`.
        log_dir: where event files and alerts go; a path or an fsspec URL.
        name: as for `HStats`.
        loggers: Lightning or Fabric loggers that get the scalars too.
        state: an earlier `state_dict`, to resume from.
        step: how many updates the weights hold, for a resume without `state`.
        recovery: a `Rewind`, as for `HStats`. A rewind happens inside `end_batch`, `state_dict` or `close`. End the
            loop when `should_stop` turns true.
        options: `probe` (a batch, texts or False), `tokenizer` and the overrides, as for `HStats`.

    Example:
        ::

            with Recorder(model, log_dir="logs", recovery=Rewind()) as recorder:
                for batch in loader:
                    recorder.start_batch(batch)
                    loss = ...
                    loss.backward()
                    recorder.before_update(optimizer)
                    optimizer.step()
                    optimizer.zero_grad()
                    recorder.end_batch(loss)
                    if recorder.should_stop:
                        break
    """

    def __init__(
        self,
        module: nn.Module,
        monitors: Sequence[Monitor] | None = None,
        *,
        log_dir: str | os.PathLike[str],
        name: str | None = None,
        loggers: Sequence[Any] = (),
        state: dict[str, Any] | None = None,
        step: int | None = None,
        recovery: Rewind | None = None,
        **options: Any,
    ) -> None:
        listed = checked_monitors(monitors)
        host = Host(
            log_dir=log_dir,
            name=checked_name(name),
            loggers=loggers,
            saved=readable(state),
            step=step,
            recovery=checked_recovery(recovery, listed),
        )
        self._engine = Engine(module, listed, Options(**options), host)
        self._owed: list[Callable[[], None]] = []  # the end of an evaluation, which waits for the other ranks

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error is None:
            self._catch_up()
        self._engine.close(error)

    @property
    def step(self) -> int:
        """The step in progress, from 0."""
        return self._engine.step

    @property
    def should_stop(self) -> bool:
        """Whether an alert named in `stop_on` was raised, or recovery has given up. All ranks see it at once."""
        return self._engine.should_stop

    @property
    def may_save(self) -> bool:
        """False once an alert has stopped the run, unless recovery has then put good weights back."""
        return self._engine.may_save

    @property
    def rewinds(self) -> list[RewindEvent]:
        """The rewinds since this recorder began, on every rank. The last has a `stop_reason` if recovery gave up."""
        return list(self._engine.recovery.events) if self._engine.recovery else []

    def start_batch(
        self,
        batch: Any,
        *,
        epoch: int | None = None,
        batch_idx: int | None = None,
        loader: int = 0,
        last_step: bool = False,
    ) -> None:
        """Call it before the forward passes on a batch.

        Args:
            batch: The batch, on any device.
            epoch: For alerts to quote.
            batch_idx: For alerts to quote.
            loader: Inside `evaluation`, the index of the batch's dataloader.
            last_step: Whether the run ends with this step. A short run's step jumps are then those of this update.
        """
        self._catch_up()
        self._engine.start_batch(batch, epoch, batch_idx, loader, ends_run=last_step)

    def before_update(self, optimizer: Optimizer, scaler: Any = None) -> None:
        """Call it for each optimizer after a step's last backward pass and before clipping, with any `GradScaler`."""
        self._engine.before_update(optimizer, scaler)

    def end_batch(
        self, loss: Tensor | float | None = None, *, accumulating: bool = False, weighted: bool = False
    ) -> None:
        """Call it after the batch, and after its update if it has one.

        Args:
            loss: The batch's loss, neither scaled nor divided by the number of accumulated batches.
            accumulating: Whether the step goes on with another batch.
            weighted: Whether the loss is weighted by the batch's share of the tokens, and so is not its own mean.
        """
        self._engine.end_batch(loss, accumulating=accumulating, weighted=weighted)

    @contextmanager
    def evaluation(self, split: str = "val", loaders: int = 1) -> Iterator[None]:
        """Enclose a validation or test run. It is logged at the last step that ended, unless an exception leaves it."""
        self._catch_up()
        self._engine.start_evaluation(split, loaders)
        complete = False
        try:
            yield
            complete = True
        finally:
            self._engine.abandon_batch()
            self._owed.append(partial(self._engine.end_evaluation, max(0, self.step - 1), complete=complete))
            # A rank with an exception cannot know yet whether it goes on, so all ranks meet at their next call.
            if self._engine.context.ranks.size == 1:
                self._catch_up()

    def state_dict(self, *, checkpoint: str | os.PathLike[str] | None = None) -> dict[str, Any]:
        """Return what a resume needs. All ranks must call it, between batches. Alerts can point to ``checkpoint``."""
        self._catch_up()
        self._engine.before_checkpoint()
        if checkpoint is not None:
            self._engine.note_checkpoint(os.fspath(checkpoint))
        return self._engine.saved()

    def close(self) -> None:
        """Log what is left of each window, and let go of the model."""
        self._catch_up()
        self._engine.close()

    def _catch_up(self) -> None:
        while self._owed:
            self._owed.pop()()
