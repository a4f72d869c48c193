"""What a monitor is, and what it is given."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer
from torchmetrics import Metric

from lightning_hstats.distributed import Ranks
from lightning_hstats.errors import SetupError, whole_number
from lightning_hstats.kernels.choice import Kernels
from lightning_hstats.model.capture.passes import Pass, Step
from lightning_hstats.model.discovery.description import Description
from lightning_hstats.model.discovery.layers import Layers
from lightning_hstats.model.discovery.parts import Parts
from lightning_hstats.model.discovery.special_ids import SpecialIds
from lightning_hstats.model.discovery.vocabulary import Vocabulary
from lightning_hstats.model.probe.probe import Probe
from lightning_hstats.outputs.teller import Teller
from lightning_hstats.records.base import Origin, Record
from lightning_hstats.records.signals import Signal

WANTS = ("gradients", "losses", "norms", "probe")


@dataclass(kw_only=True)
class Context:
    """The run that a monitor watches."""

    origin: Origin
    model: Parts
    device: torch.device  # where state belongs
    ranks: Ranks
    kernels: Kernels
    vocabulary: Vocabulary
    special_ids: SpecialIds
    directory: str  # a path or an fsspec URL, the same on all ranks
    is_kept: bool  # False if the directory is temporary
    say: Callable[[str], None]  # prints a line from this rank, without breaking a progress bar
    teller: Teller  # of alerts, rewinds and findings
    signals: tuple[Signal, ...]  # what the run's monitors declare
    inspecting: bool  # there is no training: `observe` is shown the evaluation passes, and `report` follows them
    resumed: bool  # from a checkpoint that held our state
    #: Until `Monitor.check`, only what the model's structure shows, and a probe that is not `usable`.
    description: Description
    probe: Probe
    optimizers: list[Optimizer] = field(default_factory=list)  # a Trainer's, or those seen in `before_update`
    saved_tensors: Callable[[], list[Tensor] | None] | None = None  # those that a Trainer would save now
    checkpoints: list[tuple[int, str]] = field(default_factory=list)  # (last step in it, path), oldest first
    boundary_ids: list[int] = field(default_factory=list)  # add to it in `start`: `Pass.segments` lie between these
    updates_in_backward: bool = False  # the weights had changed already when `before_update` was last called
    may_stop: bool = False  # set it in `start`: a stop is then agreed at once, and replaced checkpoints stay longer
    stop: bool = False  # set it in `report`, on any rank, to end training

    @property
    def blocks(self) -> tuple[str, ...]:
        """The module paths of the blocks."""
        return self.model.blocks

    @property
    def layers(self) -> Layers:
        """Which block, and which of its calls, each of `Pass.rows` is."""
        return self.description.layers


class Monitor:
    """The base of all monitors. Define the methods that you need; they are listed in the order of a run.

    Every method runs on every rank, and rank 0's records are written. A method that raises after the start switches
    its monitor off on all ranks, with one warning. Methods make no collective of their own, and only `check`,
    `before_step` and `report` may wait for the device. To see validation and test runs, add the methods of `Evaluates`.

    Args:
        every_n_steps: How often `report` is called.

    Example:
        A value for each token of each block, which is merged over ranks, stored, drawn and judged:

        >>> class LargestValue(Monitor):
        ...     signals = (Signal("largest_value", per="block", merge="max", bad="high"),)
        ...
        ...     def measure_block(self, states):
        ...         return {"largest_value": states.abs().amax(-1)}
    """

    #: What to capture: "norms" (and distances), "losses", "gradients", "probe".
    wants: ClassVar[frozenset[str]] = frozenset()
    #: The values that `measure_block` and `measure_step` give.
    signals: Sequence[Signal] = ()
    #: Where "losses" cost a pass through the head, as under some fused losses: on which training steps they are wanted.
    run_head_every_n_steps: int = 1
    #: Report before each checkpoint too, instead of saving an unfinished window.
    reports_before_saving: ClassVar[bool] = False
    #: Report after a new run's first step too. No window is merged or reset for that.
    reports_first_step: ClassVar[bool] = False
    #: Take no part where a model is only inspected, as by `trainer.validate`.
    needs_training: ClassVar[bool] = False
    context: Context

    def __init__(self, *, every_n_steps: int = 50) -> None:
        self.every_n_steps = whole_number("every_n_steps", every_n_steps)
        check_declarations(self)

    def __getstate__(self) -> dict[str, Any]:
        """A copy belongs to no run. Keep in ``_live`` whatever else refers to one."""
        return {name: value for name, value in vars(self).items() if name not in ("context", "_live")}

    def start(self, context: Context) -> None:
        """Make fresh state for one fit, validation or test run. Raise `SetupError` if this cannot work.

        Args:
            context: The run: its ``blocks``, ``device``, ``vocabulary``, ``ranks`` and ``probe``.
        """
        self.context = context

    def check(self) -> None:
        """Try the monitor's work once, after the first batch, and raise `SetupError` if it cannot be done."""

    def measure_block(self, states: Tensor) -> Mapping[str, Tensor]:
        """Reduce one block's states, as they pass, to ``[batch, time]`` values by signal name.

        Args:
            states: ``[batch, time, width]``, at least float32. Neither change nor keep them. Padding is left out later.
        """
        return {}

    def observe(self, seen: Pass) -> None:
        """Take in a training pass. Of ranks that hold the same tokens, only one is shown them.

        Args:
            seen: Its ``tokens`` (``ids``, ``token_mask``, ``position`` and ``targets``, each ``[batch, time]``); with
                "norms" in `wants`, ``norms`` and ``distances``, ``[layers, batch, time]``; with "losses", ``losses``
                and ``log_z``, ``[batch, time]``.
        """

    def before_step(self, step: int) -> None:
        """Use the probe on the weights before an update: a new run's first, and each on which this monitor reports.

        Args:
            step: The step in progress, from 0. Its `end_step` may use the probe too.
        """

    def before_update(self, optimizer: Optimizer, scaler: Any) -> None:
        """See each optimizer just before it updates, with its gradients unclipped.

        Args:
            optimizer: As the trainer holds it.
            scaler: The `GradScaler`, or None.
        """

    def measure_step(self, step: Step) -> Mapping[str, Tensor | float]:
        """Return values by signal name after each update: scalars, or ``[blocks]``. A signal may be left out.

        It may use the probe on step 0, and on the steps on which this monitor is due.

        Args:
            step: Its ``index``, this rank's ``loss`` and the ``learning_rate``; with "gradients" in `wants`,
                ``grad_squares``: this rank's share of the squared gradient norm of each block, the embedding, the head
                and the rest. Any but the index may be None.
        """
        return {}

    def end_step(self, step: Step) -> None:
        """Take in a finished step.

        Args:
            step: As for `measure_step`, with the values of all monitors in ``signals``.
        """

    def flush(self) -> None:
        """Add to the windows what has been held back. It is called before they are merged or saved."""

    def windows(self) -> Mapping[str, Metric]:
        """Return the metrics that are merged over ranks before `report`, reset after it, and saved in checkpoints."""
        return {}

    def report(self, step: int) -> Iterable[Record]:
        """Return the records of a step on which this monitor is due, or on which training ends between two such.

        Args:
            step: The step that has just ended, for the records.
        """
        return ()

    def report_unsaved(self, step: int) -> Iterable[Record]:
        """Before a checkpoint, once the windows are merged, return the records of what it will not hold.

        Args:
            step: The last step that has ended.
        """
        return ()

    def state_dict(self) -> dict[str, Any]:
        """Return what to keep in a checkpoint beside the windows: small, and loadable with ``weights_only=True``.

        Put token ids and training text in a dict under the key "private". It is kept in the log directory. A
        resume gets it as the run last saved it, or empty if the logs are not found.
        """
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take that back on a resume, after `start`."""

    def close(self) -> None:
        """End threads and release memory. `state_dict` may still be called."""


class Evaluates(Protocol):
    """What a monitor adds, in whole or in part, to take part in validation and test runs."""

    def evaluation_windows(self, splits: Sequence[str]) -> Sequence[Metric]:
        """Make the metrics of one run over ``splits``, such as "val" and "val_1". They are merged over ranks."""

    def observe_evaluation(self, seen: Pass) -> None:
        """Take in one of its passes."""

    def flush_evaluation(self) -> None:
        """Add to its metrics what has been held back."""

    def report_evaluation(self, step: int) -> Iterable[Record]:
        """Return its records."""


def name_of(monitor: Monitor) -> str:
    """Return the name under which a monitor's state is saved."""
    return type(monitor).__name__


def defining(method: str, monitors: Iterable[Monitor]) -> tuple[Monitor, ...]:
    """Return the monitors that have a method of their own under this name."""
    inherited = getattr(Monitor, method, None)
    return tuple(m for m in monitors if getattr(type(m), method, None) is not inherited or method in vars(m))


def check_declarations(monitor: Monitor) -> None:
    """Raise `SetupError` if a monitor's `wants` or `signals` cannot be meant."""
    wants: Any = monitor.wants
    unknown = [wants] if isinstance(wants, str) else sorted(set(wants) - set(WANTS), key=str)
    if unknown:
        raise SetupError(f"`{name_of(monitor)}.wants` must be a set of some of {WANTS}, but holds {unknown[0]!r}.")
    if not isinstance(monitor.signals, list | tuple) or not all(isinstance(each, Signal) for each in monitor.signals):
        raise SetupError(f"`{name_of(monitor)}.signals` must be a tuple of `Signal`, but is {monitor.signals!r:.80}.")
