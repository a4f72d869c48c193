"""`Rewind`: what the user asks of recovery."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from lightning_hstats.errors import SetupError, whole_number
from lightning_hstats.records.rewinds import RewindEvent


class Rewind:
    """Rolls the model back after a NaN or a lasting instability, and continues with the next batches.

    `Rewind` regularly copies the weights, buffers, optimizer state and loss scaler to host memory. When `SpikeAlerts`
    detects a non-finite value or a lasting, harmful incident, all ranks restore the latest good snapshot from before
    it. The dataloader, the step counter and the scheduler are not rolled back, so the bad batches are skipped.

    If the snapshot does no better on the current batches, the data has changed, and there is no rollback.

    Args:
        every_n_steps: Steps between snapshots. Three snapshots are kept, or four if this is below 25.
        max_rewinds: The maximum number of rewinds, counted across resumes. After that, a run that is non-finite or has
            diverged stops on the best snapshot, and any other run continues. With 0, the run stops instead of
            rewinding.
        lr_factor: Multiplies the learning rate each time the problem returns after a rewind to the same snapshot. It
            must be above 0 and at most 1.
        also_restore: Modules outside the model to roll back too, such as an EMA of its weights. Modules that are
            attributes of a Lightning callback are found automatically.
        on_rewind: A function that is called on rank 0 with each `RewindEvent`.

    Example:
        >>> from lightning_hstats import HStats
        >>> callback = HStats(recovery=Rewind(every_n_steps=50, max_rewinds=5, lr_factor=0.5))
    """

    def __init__(
        self,
        *,
        every_n_steps: int = 50,
        max_rewinds: int = 5,
        lr_factor: float = 0.5,
        also_restore: Sequence[nn.Module] = (),
        on_rewind: Callable[[RewindEvent], Any] | None = None,
    ) -> None:
        self.every_n_steps = whole_number("every_n_steps", every_n_steps)
        self.max_rewinds = whole_number("max_rewinds", max_rewinds, least=0)
        if isinstance(lr_factor, bool) or not isinstance(lr_factor, int | float) or not 0 < lr_factor <= 1:
            raise SetupError(f"`lr_factor` must be a number above 0 and at most 1, but is {lr_factor!r:.60}.")
        modules: Any = [also_restore] if isinstance(also_restore, nn.Module) else also_restore
        if not isinstance(modules, list | tuple) or not all(isinstance(each, nn.Module) for each in modules):
            raise SetupError(f"`also_restore` must be a list of modules, but is {also_restore!r:.60}.")
        if on_rewind is not None and not callable(on_rewind):
            raise SetupError(f"`on_rewind` must be a function that takes a RewindEvent, but is {on_rewind!r:.60}.")
        self.lr_factor = float(lr_factor)
        self.also_restore: tuple[nn.Module, ...] = tuple(modules)
        self.on_rewind = on_rewind

    def __repr__(self) -> str:
        return f"Rewind(every_n_steps={self.every_n_steps}, max_rewinds={self.max_rewinds}, lr_factor={self.lr_factor})"
