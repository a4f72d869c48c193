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
    """Monitors a model in a Fabric, Accelerate or plain PyTorch loop, through explicit calls.

    Every rank must make the same calls. For most loops, `watch` is simpler.

    Args:
        module: The model, wrapped or not.
        monitors: See `HStats`.
        extra: See `HStats`.
        every_n_steps: See `HStats`.
        log_dir: The path or fsspec URL for event files and alerts.
        name: See `HStats`.
        loggers: Lightning or Fabric loggers that also receive the scalars.
        share_text: See `HStats`.
        hyperparameters: Settings to store with the run, for comparing runs. Secrets are hidden.
        state: The result of an earlier `state_dict`, to resume from.
        step: The number of updates so far, for a resume without `state`.
        recovery: A `Rewind`. Rewinds happen inside `end_batch`, `state_dict` or `close`. Leave the loop when
            `should_stop` is true.
        options: `probe`, `tokenizer` and the overrides. See `HStats`.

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
            own_loop=True,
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
        """The current step, counted from 0."""
        return self._engine.step

    @property
    def should_stop(self) -> bool:
        """Whether `stop_on` has triggered, or recovery has given up. It changes on all ranks on the same step."""
        return self._engine.should_stop

    @property
    def may_save(self) -> bool:
        """Whether it is safe to save. It is False after an alert stops the run, unless good weights were restored."""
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
        """Begin a batch. Call this before its forward passes.

        Args:
            batch: The batch, on any device.
            epoch: The epoch, for alerts and the `repeated_data` check.
            batch_idx: The index of the batch, for alerts.
            loader: Inside `evaluation`, the index of the batch's dataloader.
            last_step: Whether this is the run's last step. If so, step jumps are measured on this update.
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
                f"`loader` is {loader!r}, but `evaluation` was given `loaders={self._loaders}`. Loaders are counted "
                "from 0."
            )

    def before_update(self, optimizer: Optimizer, scaler: Any = None) -> None:
        """Measure the gradients. Call this for each optimizer, after a step's last backward pass and before clipping.

        Args:
            optimizer: The optimizer that is about to step.
            scaler: The `GradScaler`, if you use one. Those of Accelerate and Fabric are found automatically.
        """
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
        """End a batch. If the batch has an update, call this after the update.

        Args:
            loss: The batch's loss, not scaled and not divided by the number of accumulated batches.
            accumulating: Whether the step continues with another batch. You can omit it if a wrapper skips the update,
                as Accelerate does during accumulation.
            weighted: Whether the loss is weighted by the batch's share of the step's tokens.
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
        """Mark the body of a ``with`` block as a validation or test run.

        The results are logged at the last finished step. Nothing is logged if the block raises.

        Args:
            split: The name of the split in tags and records.
            loaders: The number of dataloaders. Pass each batch's ``loader`` index to `start_batch`.
        """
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
        """Collect the state that a resume needs. Call this on all ranks, between batches.

        Args:
            checkpoint: The path of the checkpoint that you are saving, so that alerts can name it.

        Returns:
            A dict to pass to `Recorder` as ``state``.
        """
        self._engine.before_checkpoint()
        if checkpoint is not None:
            self._engine.note_checkpoint(os.fspath(checkpoint))
        return self._engine.state_dict()

    def close(self) -> None:
        """Log the unfinished windows, and remove the hooks from the model."""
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
