"""`Rewind`: what the user asks of recovery."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from lightning_hstats.errors import SetupError, whole_number
from lightning_hstats.records.rewinds import RewindEvent


class Rewind:
    """Puts the weights back to before a NaN or a lasting instability, and goes on with the next batches.

    Weights, buffers, optimizer state and the loss scaler are copied to host memory at regular steps. When
    `SpikeAlerts` finds a non-finite value, or an incident that persists and has done harm, all ranks restore the newest
    good copy from before its onset. The data, the step counter and the schedule do not go back, so the bad batches are
    skipped. Where that copy does no better on the present batches, the data has changed, and training goes on.

    Args:
        every_n_steps: Steps between two snapshots. Three are kept, or four if this is below 25.
        max_rewinds: How often a run may go back, counted across resumes. After that, a run that is not finite or has
            diverged is stopped on the best snapshot, and any other trains on. With 0, it stops where it would go back.
        lr_factor: Multiplies the learning rate each time the trouble comes back from the same snapshot. Above 0 and at
            most 1.
        also_restore: Modules outside the model that go back with it, such as an average of its weights. Those that a
            Lightning Trainer's callbacks hold as attributes are found without this.
        on_rewind: Called on rank 0 with each `RewindEvent`.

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
