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
from lightning_hstats.health.signals.weights import Weights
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
    weights: Weights
    device: torch.device  # where state belongs
    ranks: Ranks
    kernels: Kernels
    vocabulary: Vocabulary
    special_ids: SpecialIds
    directory: str  # a path or an fsspec URL, the same on all ranks
    is_kept: bool  # False if the directory is temporary
    say: Callable[[str], None]  # logs a line at INFO from this rank, without breaking a progress bar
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
    """Base class for monitors. Override the methods that you need. They are listed in the order in which they run.

    Every method runs on every rank, and only rank 0's records are written. If a method raises after start-up, its
    monitor is disabled on all ranks, with one warning.

    Do not call collectives in these methods. Only `check`, `before_step` and `report` may wait for the device. To
    monitor validation and testing too, add the methods of `Evaluates`.

    Args:
        every_n_steps: How often `report` is called.

    Example:
        Measure a value for each token in each block. HStats merges it over ranks, plots it and checks it for anomalies:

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
    may_be_late: bool = False  # only for built-in monitors: see `can_report_late`
    context: Context

    def __init__(self, *, every_n_steps: int = 50) -> None:
        self.every_n_steps = whole_number("every_n_steps", every_n_steps)
        check_declarations(self)

    def __getstate__(self) -> dict[str, Any]:
        """A copy belongs to no run. Keep in ``_live`` whatever else refers to one."""
        return {name: value for name, value in vars(self).items() if name not in ("context", "_live")}

    def start(self, context: Context) -> None:
        """Create the state for one fit, validation or test run. Raise `SetupError` if the monitor cannot run.

        Args:
            context: The run's ``blocks``, ``device``, ``vocabulary``, ``ranks`` and ``probe``.
        """
        self.context = context

    def check(self) -> None:
        """Try the monitor's work once, after the first batch. Raise `SetupError` if it fails."""

    def measure_block(self, states: Tensor) -> Mapping[str, Tensor]:
        """Reduce one block's hidden states to a value per token, during the forward pass.

        Args:
            states: ``[batch, time, width]``, in float32 or higher. Do not modify or keep them.

        Returns:
            A ``[batch, time]`` tensor for each signal name. HStats drops the values at padding.
        """
        return {}

    def observe(self, seen: Pass) -> None:
        """Process a training pass. If several ranks have the same tokens, this is called on only one of them.

        Args:
            seen: The pass. Its ``tokens`` has ``ids``, ``token_mask``, ``position`` and ``targets``, each ``[batch,
                time]``. With "norms" in `wants`, it has ``norms`` and ``distances``, each ``[layers, batch, time]``.
                With "losses", it has ``losses`` and ``log_z``, each ``[batch, time]``.
        """

    def before_step(self, step: int) -> None:
        """Run the probe before an update. This is called on a new run's first step, and whenever this monitor is due.

        Args:
            step: The current step, counted from 0. `end_step` may also use the probe on this step.
        """

    def before_update(self, optimizer: Optimizer, scaler: Any) -> None:
        """Inspect an optimizer just before its update. The gradients are not clipped yet.

        Args:
            optimizer: The optimizer, as the trainer holds it.
            scaler: The `GradScaler`, or None.
        """

    def measure_step(self, step: Step) -> Mapping[str, Tensor | float]:
        """Measure signals after each update. You may use the probe on step 0, and whenever this monitor is due.

        Args:
            step: The step's ``index``, this rank's ``loss``, and the ``learning_rate``. With "gradients" in `wants`,
                ``grad_squares`` holds this rank's part of the squared gradient norm of each block, the embedding, the
                head and the rest. Every field except for ``index`` may be None.

        Returns:
            A scalar or a ``[blocks]`` tensor for each signal name. A signal may be omitted.
        """
        return {}

    def end_step(self, step: Step) -> None:
        """Process a finished step.

        Args:
            step: The same as in `measure_step`, with the values of all monitors in ``signals``.
        """

    def flush(self) -> None:
        """Add any buffered values to the windows. This is called before they are merged or saved."""

    def windows(self) -> Mapping[str, Metric]:
        """Return the metrics that are merged over ranks before `report`, reset after it, and saved in checkpoints."""
        return {}

    def report(self, step: int) -> Iterable[Record]:
        """Report the current window. This is called every `every_n_steps`, and when training ends inside a window.

        Args:
            step: The step that has just ended.

        Returns:
            The records to log, such as `Scalars` or `Chart`.
        """
        return ()

    def report_unsaved(self, step: int) -> Iterable[Record]:
        """Report what a checkpoint will not hold. This is called before each save, after the windows are merged.

        Args:
            step: The last step that has ended.

        Returns:
            The records to log.
        """
        return ()

    def state_dict(self) -> dict[str, Any]:
        """Return the state to save in a checkpoint, apart from the windows.

        It must be small, and load with ``weights_only=True``. Put token ids and training text in a dict under the key
        "private", which is stored in the log directory instead. On a resume, that dict has its last saved value, or is
        empty if the logs are not found.
        """
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict` on a resume. This is called after `start`."""

    def close(self) -> None:
        """End threads and release memory. `state_dict` may still be called."""


class Evaluates(Protocol):
    """Optional methods with which a monitor takes part in validation and testing."""

    def evaluation_windows(self, splits: Sequence[str]) -> Sequence[Metric]:
        """Create the metrics for one evaluation of ``splits``, such as "val" and "val_1". HStats merges them."""

    def observe_evaluation(self, seen: Pass) -> None:
        """Process an evaluation pass."""

    def flush_evaluation(self) -> None:
        """Add any buffered values to the evaluation's metrics."""

    def report_evaluation(self, step: int) -> Iterable[Record]:
        """Return the evaluation's records."""


def can_report_late(monitor: Monitor) -> bool:
    """Whether its `flush` and `report` may run during the next step. A user's subclass might read the model in them."""
    return monitor.may_be_late and type(monitor).__module__.startswith("lightning_hstats.")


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
        raise SetupError(f"`{name_of(monitor)}.wants` must be a subset of {WANTS}, but contains {unknown[0]!r}.")
    if not isinstance(monitor.signals, list | tuple) or not all(isinstance(each, Signal) for each in monitor.signals):
        raise SetupError(f"`{name_of(monitor)}.signals` must be a tuple of `Signal`, but is {monitor.signals!r:.80}.")
