"""`Recorder`: the way in for Fabric and plain PyTorch loops."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_hstats.errors import SetupError, whole_number
from lightning_hstats.health.recovery.settings import Rewind
from lightning_hstats.monitors.base import Monitor
from lightning_hstats.recorder.call_order import CallOrder
from lightning_hstats.recorder.engine import Engine
from lightning_hstats.recorder.run_info import RunInfo
from lightning_hstats.recorder.settings import Settings, options_from
from lightning_hstats.recorder.state import readable
from lightning_hstats.recorder.updates import Updates
from lightning_hstats.records.rewinds import RewindEvent


class Recorder:
    """Watches ``module`` from now until `close`. Every rank makes the same calls.

    Args:
        module: the model, wrapped or not.
        monitors: as for `HStats`.
        extra: as for `HStats`.
        every_n_steps: as for `HStats`.
        log_dir: where event files and alerts go; a path or an fsspec URL.
        name: as for `HStats`.
        loggers: Lightning or Fabric loggers that get the scalars too.
        share_text: as for `HStats`.
        hyperparameters: stored with the run, so that a sweep shows in which its runs differ. Secrets are hidden.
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
        extra: Sequence[Monitor] = (),
        every_n_steps: int | None = None,
        name: str | None = None,
        loggers: Sequence[Any] = (),
        hyperparameters: Mapping[str, Any] | None = None,
        state: dict[str, Any] | None = None,
        step: int | None = None,
        recovery: Rewind | None = None,
        share_text: bool = False,
        **options: Any,
    ) -> None:
        settings = Settings(
            monitors=monitors,
            extra=extra,
            every_n_steps=every_n_steps,
            name=name,
            recovery=recovery,
            share_text=share_text,
            options=options_from(options),
        )
        _check_arguments(module, log_dir, loggers, state)
        info = RunInfo(
            log_dir=log_dir,
            loggers=loggers,
            hyperparameters=lambda: hyperparameters or {},
            saved=readable(state),
            step=_step_count(step),
        )
        self._engine = Engine(module, settings, info)
        self._order = CallOrder(module)
        self._updates = Updates(self._engine)
        self._loaders: int | None = None  # of the evaluation in progress

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._close(error)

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
        rewinder = self._engine.health.rewinder
        return list(rewinder.events) if rewinder else []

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
        if self._is_closed():
            return
        if self._loaders is None:
            self._order.start_batch()
            self._engine.start_batch(batch, epoch, batch_idx, ends_run=last_step)
        elif loader in range(-self._loaders, self._loaders):
            self._engine.start_evaluation_batch(batch, epoch, batch_idx, loader)
        else:
            raise SetupError(
                f"`loader` is {loader!r}, but `evaluation` was given `loaders={self._loaders}`, and they count from 0."
            )

    def before_update(self, optimizer: Optimizer, scaler: Any = None) -> None:
        """Call it for each optimizer after a step's last backward pass and before clipping, with any `GradScaler`."""
        if not hasattr(optimizer, "param_groups"):
            raise SetupError(
                f"`before_update` takes one optimizer, but got a {type(optimizer).__name__}. "
                "With several optimizers, call it once for each."
            )
        if not self._is_closed():
            self._order.before_update(optimizer)
            self._updates.announce(optimizer, scaler, is_late=self._order.is_late)

    def end_batch(
        self, loss: Tensor | float | None = None, *, accumulating: bool = False, weighted: bool = False
    ) -> None:
        """Call it after the batch, and after its update if it has one.

        Args:
            loss: The batch's loss, neither scaled nor divided by the number of accumulated batches.
            accumulating: Whether the step goes on with another batch. If a wrapper has skipped the update, as
                Accelerate's does while it accumulates, the step goes on anyway.
            weighted: Whether the loss is weighted by the batch's share of the tokens, and so is not its own mean.
        """
        if self._is_closed():
            return
        if self._loaders is not None:
            self._engine.end_evaluation_batch()
        else:
            accumulating = self._updates.end_batch() or accumulating
            self._order.end_batch(ends_step=not accumulating)
            self._engine.end_batch(loss, accumulating=accumulating, weighted=weighted)

    @contextmanager
    def evaluation(self, split: str = "val", loaders: int = 1) -> Iterator[None]:
        """Enclose a validation or test run. It is logged at the last step that ended, unless an exception leaves it."""
        if self._is_closed():
            yield
            return
        self._loaders = whole_number("loaders", loaders)
        try:
            with self._engine.evaluating(split, loaders):
                yield
        finally:
            self._loaders = None

    def state_dict(self, *, checkpoint: str | os.PathLike[str] | None = None) -> dict[str, Any]:
        """Return what a resume needs. All ranks must call it, between batches. Alerts can point to ``checkpoint``."""
        self._engine.before_checkpoint()
        if checkpoint is not None:
            self._engine.note_checkpoint(os.fspath(checkpoint))
        return self._engine.state_dict()

    def close(self) -> None:
        """Log what is left of each window, and let go of the model."""
        self._close(None)

    def _close(self, error: BaseException | None) -> None:
        self._updates.close()
        self._order.close(failed=error is not None)
        self._engine.close(error)

    def _is_closed(self) -> bool:
        if self._engine.is_closed:
            self._order.tell("This `Recorder` is closed, so nothing more is logged. Call `close()` after the loop.")
        return self._engine.is_closed


def _check_arguments(module: Any, log_dir: Any, loggers: Any, state: Any) -> None:
    if not isinstance(module, nn.Module):
        raise SetupError(f"`module` must be the model, a `torch.nn.Module`, but is {module!r:.60}.")
    if not isinstance(log_dir, str | os.PathLike):
        raise SetupError(f"`log_dir` must be the folder for the logs, as a path or a URL, but is {log_dir!r:.60}.")
    if hasattr(loggers, "log_metrics") or not isinstance(loggers, Iterable):
        raise SetupError(f"`loggers` must be a list, such as `loggers=[logger]`, but is {loggers!r:.60}.")
    if state is not None and not isinstance(state, Mapping):
        raise SetupError(
            f"`state` must be what `recorder.state_dict()` returned, but is {state!r:.60}. "
            "If it is in a file, load it with `torch.load` first."
        )


def _step_count(step: Any) -> int | None:
    if step is None:
        return None
    if hasattr(step, "item"):  # a tensor or a NumPy number, as a checkpoint may hold
        step = step.item()
    return whole_number("step", step, least=0)
