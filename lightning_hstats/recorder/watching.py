"""`watch`: a `Recorder` that needs no calls."""

import atexit
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch.distributed as dist
from torch import nn

from lightning_hstats.monitors.base import Monitor
from lightning_hstats.recorder.loop_hooks import LoopHooks
from lightning_hstats.recorder.recorder import Recorder
from lightning_hstats.wrapping import argument, wrapped_method

_DESTROY = "destroy_process_group"


def watch(
    module: nn.Module, monitors: Sequence[Monitor] | None = None, *, log_dir: str | os.PathLike[str], **arguments: Any
) -> Recorder:
    """Monitor a model in a plain PyTorch, Accelerate or Fabric loop. Every rank must call this.

    Hooks detect the batches, backward passes, updates and evaluations, so the loop needs no other change.

    Args:
        module: The model, wrapped or not. It must already be on its device.
        monitors: See `HStats`.
        log_dir: The path or fsspec URL for event files and alerts.
        arguments: The other arguments of `Recorder`.

    Returns:
        A `Recorder` that closes when the process exits. To close it earlier, call `close` or use a ``with`` block.

    Example:
        ::

            watch(model, log_dir="logs")
            for ids, targets in loader:
                F.cross_entropy(model(ids).mT, targets).backward()
                optimizer.step()
                optimizer.zero_grad()
    """
    return _Watcher(module, monitors, log_dir=log_dir, **arguments)


class _Watcher(Recorder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._order.close(failed=False)  # no call can be misplaced
        self._loop, self._cleanup = LoopHooks(self._engine), ExitStack()
        atexit.register(self._close_at_exit)
        self._cleanup.callback(atexit.unregister, self._close_at_exit)
        if self._engine.context.ranks.size > 1:
            for owner in (dist, sys.modules["__main__"]):  # a script may have imported the function by its name
                if hasattr(owner, _DESTROY):
                    self._cleanup.enter_context(wrapped_method(owner, _DESTROY, self._close_before_group))

    def start_batch(self, *_args: Any, **_kwargs: Any) -> None:
        self._order.tell(
            "`watch` follows the loop automatically. Remove the calls of `start_batch`, `before_update` and "
            "`end_batch`."
        )

    before_update = end_batch = start_batch

    @contextmanager
    def evaluation(self, split: str = "val", loaders: int = 1) -> Iterator[None]:
        """Name the passes of an evaluation. Use one for each dataloader."""
        with ExitStack() as stack:
            if not self._is_closed():
                stack.enter_context(self._loop.evaluating(split))
            yield

    def state_dict(self, *, checkpoint: str | os.PathLike[str] | None = None) -> dict[str, Any]:
        self._loop.catch_up()
        return super().state_dict(checkpoint=checkpoint)

    def _close(self, error: BaseException | None) -> None:
        self._cleanup.close()
        self._loop.close(error)

    def _close_before_group(self, destroy: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        if argument(args, kwargs, 0, "group") in (None, dist.group.WORLD) and sys.exception() is None:
            self.close()
        destroy(*args, **kwargs)

    def _close_at_exit(self) -> None:
        is_interactive = hasattr(sys, "ps1")  # its last exception did not end it
        self._close(None if is_interactive else getattr(sys, "last_value", None))
