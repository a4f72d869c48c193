"""When to take a snapshot, when to go back, when to lower the rate, and when to give up."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer

from lightning_hstats.errors import SetupError, warn
from lightning_hstats.health.recovery import slots
from lightning_hstats.health.recovery.rate import RateFactor
from lightning_hstats.health.recovery.settings import Rewind
from lightning_hstats.health.recovery.snapshots import SnapshotError, Snapshots
from lightning_hstats.monitors.base import Context, Monitor
from lightning_hstats.monitors.spike_alerts import SpikeAlerts, Trouble
from lightning_hstats.records.rewinds import RewindEvent, Rewound


class Rewinder:
    """Recovery for one fit. Every rank makes the same calls, and comes to the same decisions.

    What fails in the first step raises `SetupError`. What fails later switches recovery off, with a warning.

    Args:
        monitors: The run's, which need not have started yet.
        holders: Objects whose attributes may be copies of the model, such as a trainer's callbacks.
        saved: From `state_dict`, on a resume.
    """

    def __init__(
        self,
        settings: Rewind,
        context: Context,
        monitors: Sequence[Monitor],
        holders: Sequence[Any],
        saved: dict[str, Any],
    ) -> None:
        _refuse_unserved(context)
        self._settings, self._context = settings, context
        self.detector = next(monitor for monitor in monitors if isinstance(monitor, SpikeAlerts))
        self.events: list[RewindEvent] = []  #: of this fit, with the one that stopped it
        self._count, self._rate = int(saved.get("rewinds", 0)), RateFactor(saved.get("rate", {}))
        modules = partial(_modules, [context.model.root, *settings.also_restore], holders)
        counts = [slots.attribute_slot(holder, "n_averaged") for holder in holders if hasattr(holder, "n_averaged")]
        self._snapshots = Snapshots(modules, counts, context.model.sharding, context.ranks, settings.every_n_steps)
        self._optimizers: list[Optimizer] = []
        self._scalers: list[Any] = []
        self._earliest = 0  # step of the next snapshot
        self._is_on, self._has_started = True, False
        for optimizer in context.optimizers:
            self._meet(optimizer)
        context.may_stop = True

    @property
    def trusted_until(self) -> int:
        """Checkpoints of fewer steps than this have been followed by enough healthy ones."""
        return self._healthy_until - self._snapshots.margin + 1 if self._is_on else 2**62

    def wants_verdict(self, step: int, *, ends_run: bool) -> bool:
        """Whether ``step`` is to be judged at once. A snapshot or a rewind must leave no step waiting for that."""
        return self._is_on and (ends_run or self._is_due(step + 1) or self.detector.trouble is not None)

    def start_step(self, step: int) -> None:
        held = self._snapshots.held
        if self._is_on and (not held or (self._is_due(step) and held[-1].step < step)):
            with self._guard():
                self._snapshots.take(step, self.detector.baselines(), self._healthy_until)

    def before_update(self, optimizer: Optimizer, scaler: Any) -> None:
        with self._guard():
            if self._is_on and scaler is not None and all(scaler is not known for known in self._scalers):
                self._scalers.append(scaler)
                if scaler.is_enabled():
                    self._snapshots.add_scaler(scaler)
            self._rate.before_update(self._meet(optimizer))
        self.before_change()

    def before_change(self) -> None:
        """Call it before the weights may change."""
        self._snapshots.join()

    def end_step(self) -> None:
        self._rate.end_step()
        if not self._has_started and self._optimizers:
            memory, every = self._snapshots.describe_memory(), self._settings.every_n_steps
            self._has_started = True
            if self._context.ranks.rank == 0:
                self._context.say(f"HStats: recovery takes a snapshot every {every} steps, and keeps {memory}.")

    def act(self, step: int, *, detector_is_on: bool) -> list[Rewound]:
        """Go back if the judged steps call for it. Call it between steps: ``step`` is the next."""
        if self._is_on and not detector_is_on:
            self._switch_off("`SpikeAlerts` is off.")
        if not self._is_on or not self._snapshots.held:
            return []
        if not self._optimizers and self.detector.judge.age:
            raise SetupError("`recovery` has met no optimizer. Call `recorder.before_update(optimizer)` in each step.")
        if (trouble := self.detector.trouble) is None:
            self._snapshots.note_healthy(self._healthy_until)
            return []
        self.events.append(event := self._rewind(step, trouble))
        if self._context.ranks.rank == 0:
            self._context.teller.announce("rewind", event, self._settings.on_rewind)
        return [Rewound(step=step - 1, event=event)]

    def state_dict(self) -> dict[str, Any]:
        return {"rewinds": self._count, "rate": self._rate.state_dict()}

    def close(self) -> None:
        self._is_on = False
        self._snapshots.clear()
        self._rate.close()

    @property
    def _healthy_until(self) -> int:
        return 0 if (last := self.detector.last_healthy_step) is None else last + 1

    def _is_due(self, step: int) -> bool:
        return step % self._settings.every_n_steps == 0 and step >= self._earliest

    def _meet(self, wrapped: Optimizer) -> Optimizer:
        optimizer = slots.plain_optimizer(wrapped)
        if all(optimizer is not known for known in self._optimizers):
            self._optimizers.append(optimizer)
            self._rate.add(optimizer)
            if self._is_on:
                self._snapshots.add_optimizer(optimizer)
        return optimizer

    def _rewind(self, step: int, trouble: Trouble) -> RewindEvent:
        context, settings = self._context, self._settings
        snapshot, is_good = self._snapshots.best_for(trouble.onset)
        reasons = {
            "an alert in `stop_on` was raised": context.stop,
            "no snapshot from before the onset was followed by a healthy step": not is_good,
            f"`max_rewinds` is {settings.max_rewinds}, and they are used up": self._count >= settings.max_rewinds,
        }
        reason = next((text for text, holds in reasons.items() if holds), None)
        restored = True
        try:
            self._snapshots.restore(snapshot)
        except SnapshotError as error:
            restored, reason = False, f"the weights may be only partly restored. {error}".rstrip(".")
        came_back = bool(self.events) and snapshot.step <= self.events[-1].to_step
        cut = settings.lr_factor if came_back and reason is None else 1.0
        self._rate.multiply(cut)
        self.detector.go_back(snapshot.baselines, step, cut)
        # A snapshot of nearly the same weights would hide that the trouble has come back.
        self._earliest, snapshot.is_good = step + max(self._snapshots.margin, settings.every_n_steps // 2), is_good
        self._count += reason is None
        if reason is not None:
            context.stop, self._is_on = True, False
        # The weights that the onset ran on may be its cause, so a checkpoint of them is spoiled too.
        first_spoiled = max(trouble.onset, snapshot.step + 1)
        spoiled = [entry for entry in context.checkpoints if entry[0] + 1 >= first_spoiled]
        context.checkpoints[:] = [entry for entry in context.checkpoints if entry not in spoiled]
        return RewindEvent(
            step=step,
            to_step=snapshot.step,
            alert=trouble.alert,
            lr_factor=self._rate.factor,
            onset=trouble.onset,
            spoiled_checkpoints=tuple(path for _, path in spoiled),
            stop_reason=reason,
            restored=restored,
        )

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except SetupError as error:
            if not self._has_started:
                raise
            self._switch_off(str(error))

    def _switch_off(self, why: str) -> None:
        """The factor on the rate stays."""
        if self._is_on and self._context.ranks.rank == 0:
            warn(f"Recovery is off, and training goes on. {why}")
        self._is_on = False
        self._snapshots.clear()


def _modules(named: list[nn.Module], holders: Sequence[Any]) -> list[nn.Module]:
    """A callback may make its copy of the model at any time, so this is asked for each snapshot."""
    held = (value for holder in holders for value in getattr(holder, "__dict__", {}).values())
    return [*named, *(value for value in held if isinstance(value, nn.Module))]


def _refuse_unserved(context: Context) -> None:
    root, sharding = context.model.root, context.model.sharding
    unserved = {
        "DeepSpeed": sharding.zero3 or type(root).__module__.startswith("deepspeed"),
        "`FullyShardedDataParallel`, the first FSDP": sharding.wrappers,
        "XLA": context.device.type == "xla",
    }
    if found := [name for name, holds in unserved.items() if holds]:
        raise SetupError(
            f"`recovery` cannot restore a model under {found[0]}. Use one device, DDP or FSDP2 "
            "(`fully_shard`, or Lightning's `ModelParallelStrategy`), or leave `recovery` out."
        )
