"""`SpikeAlerts`: the settings for judging every step's signals."""

import math
import socket
from collections.abc import Callable, Mapping, Sequence
from difflib import get_close_matches
from typing import Any, NamedTuple

from lightning_hstats.errors import SetupError, choices, whole_number
from lightning_hstats.health.alerts.detector import Detector
from lightning_hstats.health.alerts.judge import KINDS
from lightning_hstats.health.alerts.replay import replay
from lightning_hstats.health.alerts.resume import RESUME_SIGNALS
from lightning_hstats.health.alerts.tables import from_table
from lightning_hstats.health.signals.builtin import BUILT_IN, RESERVED
from lightning_hstats.monitors.base import Context, Monitor
from lightning_hstats.outputs.notifier import Notifier
from lightning_hstats.records.alerts import Alert
from lightning_hstats.records.reading import History
from lightning_hstats.records.signals import SOURCE_LOSS, source_of

_MOST_STEPS = 10_000  # in one window, which is allocated at the start
_NEAR_MISS = 0.88  # how like a kind a name in `ignore` must be to count as a misspelling of it
PERSISTENT = "persistent"


class SignalLog(Monitor):
    """Asks for the built-in signals and those of other monitors to be stored, without alerts.

    Args:
        every_n_steps: How often the recorded steps are brought to the host; at most 10,000.
    """

    wants = frozenset({"norms", "gradients"})
    reports_before_saving = needs_training = may_be_late = True

    def __init__(self, *, every_n_steps: int = 25) -> None:
        super().__init__(every_n_steps=whole_number("every_n_steps", every_n_steps, most=_MOST_STEPS))

    def start(self, context: Context) -> None:
        super().start(context)
        if taken := [signal.name for signal in context.signals if signal.name in RESERVED]:
            raise SetupError(f"A monitor declares the signal {taken[0]!r}, which is built in. Give it another name.")


class OpenIncident(NamedTuple):
    """An incident that has not ended. It is the same on all ranks."""

    onset: int  # its first unusual step
    alert: Alert | None  # the latest that it raised, without its files; None while that waits for the next steps
    persists: bool  # it has not passed by itself


class SpikeAlerts(SignalLog):
    """Checks every step for spikes, drift and non-finite values, and raises an `Alert` for each incident.

    It monitors each block's norms and jumps, the loss, the gradient norm, and the signals of other monitors.

    Args:
        every_n_steps: How often the recorded steps are copied to the host and checked. At most 10,000.
        on_alert: A function that is called on rank 0 with each `Alert`.
        sensitivity: Divides all thresholds for changes. With 2, changes half as large raise an alert.
        ignore: The kinds and signals that raise no alert.
        stop_on: The kinds that stop training: "spike", "drop", "drift", "non_finite" or "resume".
        notify: Apprise URLs to notify. "env:NAME" reads the URL from an environment variable.
        notify_on: The kinds that are sent immediately. "persistent" sends any incident that does not end by itself.

    Example:
        >>> losses = [3.0] * 200 + [3.3] * 50
        >>> [(alert.step, alert.signal) for alert in SpikeAlerts().replay({"step": range(250), "loss": losses})]
        [(200, 'loss')]
    """

    def __init__(
        self,
        *,
        every_n_steps: int = 25,
        on_alert: Callable[[Alert], Any] | None = None,
        sensitivity: float = 1.0,
        ignore: str | Sequence[str] = (),
        stop_on: str | Sequence[str] | None = None,
        notify: str | Sequence[str] | None = None,
        notify_on: str | Sequence[str] = ("non_finite", PERSISTENT),
    ) -> None:
        super().__init__(every_n_steps=every_n_steps)
        if on_alert is not None and not callable(on_alert):
            raise SetupError(f"`on_alert` must be a function that takes an Alert, but is {on_alert!r:.60}.")
        if isinstance(sensitivity, bool) or not isinstance(sensitivity, int | float) or not 0 < sensitivity < math.inf:
            raise SetupError(f"`sensitivity` must be a number above 0, but is {sensitivity!r:.60}.")
        self.on_alert, self.sensitivity = on_alert, float(sensitivity)
        self.ignore = choices("ignore", ignore, None)  # checked in full once the run's signals are known
        like_kinds = [each for each in self.ignore if get_close_matches(each.lower(), KINDS, cutoff=_NEAR_MISS)]
        choices("ignore", like_kinds, KINDS)
        self.stop_on = choices("stop_on", stop_on, KINDS)
        self.notify_on = choices("notify_on", notify_on, (*KINDS, PERSISTENT))
        if both := set(self.stop_on) & set(self.ignore):
            raise SetupError(f"{min(both)!r} is in both `stop_on` and `ignore`, so it would never stop the run.")
        self.may_be_late = on_alert is None and not self.stop_on
        self.notifier = Notifier(notify or ())

    def replay(self, run: History | Mapping[str, Any] | Sequence[Mapping[str, Any]] | Any) -> list[Alert]:
        """Run the detector with these settings on a finished run.

        Args:
            run: A run from `read_run`, or a table with ``step``, ``loss``, and optionally ``grad_norm`` and ``lr``. The
                table can be a mapping, a DataFrame, or a list of rows such as ``trainer.state.log_history``. Rows may
                be in any order, and may skip steps. If a step is repeated, its last value is used. NaN, None and "" are
                missing values. They count as non-finite if they replace the last expected losses, and so does a NaN in
                a list of rows.

        Returns:
            The alerts that would have been raised, and how they ended. They name no batch, token or checkpoint.
        """
        if isinstance(run, History):
            return replay(self._new_detector(), run.signals, run.alerts, run.recovery_events)
        return replay(self._new_detector(), [from_table(run)])

    @property
    def last_healthy_step(self) -> int | None:
        """The latest checked step before any open incident. It is the same on all ranks.

        It can decrease, because a lasting change or a drift is detected some steps after it begins.
        """
        return self.detector.rules.incidents.last_healthy

    @property
    def incident(self) -> OpenIncident | None:
        """The incident that is open after the latest checked step, or None."""
        incidents = self.detector.rules.incidents
        if not incidents.is_open:
            return None
        return OpenIncident(incidents.onset, self.detector.latest_alert, incidents.persists)

    def send_test_message(self) -> None:
        """Send a message to each URL in `notify`, and wait. Raises `SetupError` if one is not delivered."""
        message = {"title": "HStats: test message", "body": f"Alerts from {socket.gethostname()} will arrive here."}
        if not self.notifier:
            raise SetupError("`notify` lists no URL.")
        if problem := self.notifier.problem(message):
            raise SetupError(problem)

    def start(self, context: Context) -> None:
        super().start(context)
        signals = [signal.name for signal in (*BUILT_IN, *context.signals)]
        named = tuple(each for each in self.ignore if not source_of(each))  # sources are not known yet
        choices("ignore", named, (*KINDS, *RESUME_SIGNALS, SOURCE_LOSS, *signals))
        self._live = self._new_detector()

    def check(self) -> None:
        if self.notifier and self.context.ranks.rank == 0 and (problem := self.notifier.problem()):
            raise SetupError(problem)

    @property
    def detector(self) -> Detector:
        return self._live

    def _new_detector(self) -> Detector:
        return Detector(self.sensitivity, self.ignore, urgent=self.stop_on)
