"""What a monitor is, and what it is given."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch

from lightning_hstats.distributed import Ranks
from lightning_hstats.errors import whole_number
from lightning_hstats.metrics.mergeable import Mergeable
from lightning_hstats.model.probe import Probe
from lightning_hstats.model.seen import Pass, Step
from lightning_hstats.model.vocabulary import Vocabulary
from lightning_hstats.records.base import Origin, Record


@dataclass
class Context:
    """The run that a monitor watches."""

    origin: Origin
    blocks: tuple[str, ...]  # module paths
    device: torch.device  # where state belongs
    ranks: Ranks
    vocabulary: Vocabulary
    probe: Probe
    directory: str  # a path or an fsspec URL, the same on all ranks
    say: Callable[[str], None]  # prints a line from this rank, without breaking a progress bar
    checkpoints: list[tuple[int, str]] = field(default_factory=list)  # (last step in it, path), oldest first
    causal: bool = True  # each position sees only those before it; known once `check` is called
    no_losses: str | None = None  # why `Pass.losses` is missing in training; known once `check` is called
    may_stop: bool = False  # set it in `start`: replaced checkpoints are then kept a while longer
    stop: bool = False  # set it in `report`, on all ranks alike, to end training


class Monitor:
    """The base of all monitors. **Provisional**: it may change between minor versions.

    Every method runs on every rank, and rank 0's records are written. A method that raises after the first step
    switches its monitor off on all ranks, with one warning. Only `report` and its kin may wait for the device.
    """

    #: What to capture: "norms" (and distances), "losses", "gradients", "probe".
    wants: ClassVar[frozenset[str]] = frozenset()
    #: Report before each checkpoint too, instead of saving an unfinished window.
    reports_before_saving: ClassVar[bool] = False
    context: Context

    def __init__(self, *, every_n_steps: int = 50) -> None:
        self.every_n_steps = whole_number("every_n_steps", every_n_steps)

    def __getstate__(self) -> dict[str, Any]:
        """A copy belongs to no run."""
        return {name: value for name, value in vars(self).items() if name != "context"}

    def start(self, context: Context) -> None:
        """Make fresh state for one fit, validation or test run. Raise `SetupError` if this cannot work."""
        self.context = context

    def boundaries(self) -> Sequence[int]:
        """The ids between which `Pass.segments` should be measured."""
        return ()

    def check(self) -> None:
        """Once, after the first training batch: rehearse, and raise `SetupError` if this cannot work."""

    def before_step(self, step: int) -> None:
        """Before the update of a step on which this monitor is due."""

    def observe(self, seen: Pass) -> None:
        """Take in a training pass. Of ranks that hold the same tokens, only one is shown them."""

    def end_step(self, step: Step) -> None:
        """After each step's update."""

    def flush(self) -> None:
        """Before the windows are merged or saved: add to them what has been held back."""

    def windows(self) -> Mapping[str, Mergeable]:
        """State that is merged over ranks before `report`, reset after it, and saved in checkpoints."""
        return {}

    def report(self, step: int) -> Iterable[Record]:
        """On due steps, and when training ends between two of them."""
        return ()

    def report_alone(self, step: int) -> Iterable[Record]:
        """After an exception: what can be said from this rank's own windows, with no collective or model pass."""
        return ()

    def evaluation_windows(self, splits: Sequence[str]) -> Sequence[Mergeable]:
        """Make the state of one validation or test run. It is merged before `report_evaluation`."""
        return ()

    def observe_evaluation(self, seen: Pass) -> None:
        """Take in a validation or test pass. It has losses, but no norms."""

    def report_evaluation(self, step: int) -> Iterable[Record]:
        """After a validation or test run."""
        return ()

    def state_dict(self) -> dict[str, Any]:
        """What to keep in a checkpoint beside the windows: small, and loadable with ``weights_only=True``."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """After `start`, on a resume."""

    def close(self) -> None:
        """End threads and release memory. `state_dict` may still be called."""
