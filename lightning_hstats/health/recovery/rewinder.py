"""Recovery for one fit: when to take a snapshot, and carrying out what `decision` calls for."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer

from lightning_hstats.distributed import Ranks
from lightning_hstats.errors import SetupError, warn
from lightning_hstats.health.alerts.detector import Detector, Trouble
from lightning_hstats.health.recovery import slots
from lightning_hstats.health.recovery.checkpoints import CheckpointPolicy
from lightning_hstats.health.recovery.decision import Action, Level, Situation
from lightning_hstats.health.recovery.rate import RateCut
from lightning_hstats.health.recovery.saved_weights import SavedWeights
from lightning_hstats.health.recovery.settings import Rewind
from lightning_hstats.health.recovery.snapshots import Snapshot, SnapshotError, Snapshots
from lightning_hstats.model.discovery import deepspeed
from lightning_hstats.model.discovery.parameters import unpacked_parameters
from lightning_hstats.model.discovery.parts import Parts
from lightning_hstats.outputs.console import inform, say
from lightning_hstats.records.alerts import with_ending
from lightning_hstats.records.rewinds import RewindEvent

_WATCHED_STEPS = 200  # after its latest alert, for which trouble that is left alone may still be undone
_NO_SNAPSHOT = "no snapshot from before the problem was followed by a healthy step"


@dataclass
class _Trial:
    """One step on a snapshot's weights. Its update is thrown away."""

    situation: Situation
    present: Snapshot | None = None  # what training goes on with if the snapshot does no better; None until it begins


@dataclass(frozen=True)
class Verdict:
    """What the detector is to make of the trouble that began at ``onset``. By default, the run is taken as healthy."""

    onset: int
    blames_data: bool = False
    rewind: RewindEvent | None = None
    baselines: dict[str, Any] = field(default_factory=dict)  # of the snapshot that it has restored


class Rewinder:
    """Every rank makes the same calls, and comes to the same decisions. It only reads the detector.

    What fails in the first step raises `SetupError`. What fails later switches recovery off, with a warning.

    Args:
        holders: Objects whose attributes may be copies of the model, such as a trainer's callbacks.
        saved: From `state_dict`, on a resume.
    """

    def __init__(
        self,
        settings: Rewind,
        model: Parts,
        ranks: Ranks,
        detector: Detector,
        checkpoints: CheckpointPolicy,
        holders: Sequence[Any],
        saved: dict[str, Any],
    ) -> None:
        self._settings, self._ranks, self._detector, self._checkpoints = settings, ranks, detector, checkpoints
        self.events: list[RewindEvent] = []  #: of this fit, with the one that stopped it
        self.rate = RateCut(saved.get("rate", {}))
        self._count = int(saved.get("rewinds", 0))
        modules = partial(_modules, [model.root, *settings.also_restore], holders)
        counts = [slots.attribute_slot(holder, "n_averaged") for holder in holders if hasattr(holder, "n_averaged")]
        self._snapshots = Snapshots(modules, counts, model.sharding, ranks, settings.every_n_steps)
        self._optimizers: list[Optimizer] = []
        self._root, self._saved_weights = model.root, SavedWeights(ranks, self._optimizers)
        self._scalers: list[Any] = []
        self._earliest = 0  # step of the next snapshot
        self._has_lazy_weights = any(map(nn.parameter.is_lazy, model.root.parameters()))
        self._postponed: int | None = None  # the step whose snapshot waits until its first pass has made those
        self.is_on, self._has_started = True, False
        self._looked_at: int | None = None  # the latest judged step that was acted on
        # Of the present trouble:
        self._trial: _Trial | None = None
        self._tried_at: int | None = None
        self._said: set[str] = set()
        checkpoints.margin = self._snapshots.margin

    @property
    def in_trial(self) -> bool:
        """Whether the step in progress runs on a snapshot's weights, only to see how they do."""
        return self._trial is not None and self._trial.present is not None

    def wants_verdict(self, step: int) -> bool:
        """Whether ``step`` is to be judged at once. A snapshot or a rewind must leave no step waiting for that."""
        has_news = self._detector.trouble is not None and self._looked_at != self._detector.step
        return self.is_on and (self._is_due(step + 1) or self.in_trial or has_news)

    def add_optimizer(self, wrapped: Optimizer) -> None:
        optimizer = slots.restorable(wrapped)
        if all(optimizer is not known for known in self._optimizers):
            self._optimizers.append(optimizer)
            self.rate.add(optimizer)
            if self.is_on:
                self._snapshots.add_optimizer(optimizer)

    def start_step(self, step: int) -> None:
        held = self._snapshots.held
        with self._guard():
            if self.is_on and self._trial is not None:
                self._start_trial(self._trial, step)
            elif self._has_lazy_weights:
                self._postponed = step
            elif self.is_on and (not held or (self._is_due(step) and held[-1].step < step)):
                self._take(step)

    def before_update(self, optimizer: Optimizer, scaler: Any) -> None:
        with self._guard():
            postponed, self._postponed, self._has_lazy_weights = self._postponed, None, False
            if self.is_on and postponed is not None:
                self._take(postponed)
            if self.is_on and scaler is not None and all(scaler is not known for known in self._scalers):
                self._scalers.append(scaler)
                if scaler.is_enabled():
                    self._snapshots.add_scaler(scaler)
            self.add_optimizer(optimizer)
        self.before_change()

    def before_change(self) -> None:
        """Call it before the weights may change."""
        self._snapshots.join()

    def note_checkpoint(self, steps: int) -> None:
        """Call it when the weights after ``steps`` steps are saved."""
        if self._snapshots.held:
            self._saved_weights.note_checkpoint(steps, self._snapshots.held[0].step)

    def end_step(self) -> None:
        self.rate.end_step()
        if not self._has_started and self._optimizers:
            memory, every = self._snapshots.describe_memory(), self._settings.every_n_steps
            self._has_started = True
            self._say(f"recovery takes a snapshot every {every} steps, and keeps {memory}.", inform)

    def act(self, step: int, *, must_stop: bool) -> Verdict | None:
        """Do what the judged steps call for, and return what came of it. Call it between steps: ``step`` is the next.

        Args:
            must_stop: An alert in `stop_on` was raised.
        """
        detector, trouble = self._detector, self._detector.trouble
        if not self.is_on or not self._snapshots.held:
            return None
        if not self._optimizers and detector.rules.age:
            raise SetupError(
                "`recovery` has not seen an optimizer. Call `recorder.before_update(optimizer)` in each step."
            )
        if trouble is None:
            self._snapshots.note_healthy(detector.healthy_until)
            self._forget_trouble()
            return None
        if self.in_trial:
            return self._end_trial(step, trouble)
        if self._looked_at == detector.step or detector.due is not None:  # an alert that waits may tell more
            return None
        self._looked_at = detector.step
        if must_stop:
            return self._rewind(step, trouble, stop_reason="an alert in `stop_on` was raised")
        obstacle = self._obstacle(trouble)
        if trouble.is_non_finite and (obstacle is None or not detector.is_finite):
            return self._rewind(step, trouble, stop_reason=obstacle)
        return self._act_on_finite(step, trouble)

    def switch_off(self, why: str) -> None:
        """The cut of the rate stays."""
        if self.is_on and self._ranks.rank == 0:
            warn(f"Recovery is disabled, and training continues. {why}")
        self.is_on, self._trial = False, None
        self._snapshots.clear()

    def state_dict(self) -> dict[str, Any]:
        return {"rewinds": self._count, "rate": self.rate.state_dict()}

    def close(self) -> None:
        if self._trial is not None and self._trial.present is not None:
            self._abandon_trial(self._trial.present)
        self.is_on, self._trial = False, None
        self._snapshots.clear()
        self.rate.close()

    def _is_due(self, step: int) -> bool:
        return step % self._settings.every_n_steps == 0 and step >= self._earliest

    def _take(self, step: int) -> Snapshot:
        detector = self._detector
        snapshot = self._snapshots.take(step, detector.baselines(), Level.of(detector), detector.healthy_until)
        # Only now is a sharded model sure to hold the parameters that are trained.
        self._saved_weights.parameters = list(unpacked_parameters(self._root).values())
        return snapshot

    # Deciding.

    def _obstacle(self, trouble: Trouble) -> str | None:
        """Return why the run cannot go back, if it cannot."""
        if not self._snapshots.best_for(trouble.onset).is_good_for(trouble.onset):
            return _NO_SNAPSHOT
        if self._count >= self._settings.max_rewinds:
            return f"the limit of `max_rewinds={self._settings.max_rewinds}` is reached"
        return None

    def _act_on_finite(self, step: int, trouble: Trouble) -> Verdict | None:
        snapshot = self._snapshots.best_for(trouble.onset)
        good_step = min(snapshot.step + self._snapshots.margin, trouble.onset) - 1
        situation = Situation(self._detector, trouble, snapshot.level, good_step)
        came_straight_back = bool(self.events) and trouble.onset <= self.events[-1].step
        action = situation.action(came_straight_back=came_straight_back, tried_at=self._tried_at)
        if action is Action.WATCH:
            return self._watch(step, trouble, "the loss shows no harm so far")
        if action is Action.TRY and snapshot.is_good_for(trouble.onset):
            self._trial = _Trial(situation)
            return None
        return self._rewind_if_possible(step, trouble, situation)

    def _rewind_if_possible(self, step: int, trouble: Trouble, situation: Situation) -> Verdict | None:
        """A finite run may well mend itself, so it is stopped only where it has diverged, or the user wants that."""
        obstacle = self._obstacle(trouble)
        if obstacle is None:
            return self._rewind(step, trouble, max_lr=situation.lower_rate(self._settings.lr_factor))
        if obstacle != _NO_SNAPSHOT and (situation.has_diverged or self._settings.max_rewinds == 0):
            return self._rewind(step, trouble, stop_reason=obstacle)
        return self._watch(step, trouble, obstacle)

    def _watch(self, step: int, trouble: Trouble, why: str) -> Verdict | None:
        if why not in self._said and self._tried_at is None and not trouble.has_passed:
            self._said.add(why)
            self._say(f"training continues without a rewind to before step {trouble.onset}, because {why}.")
        latest = trouble.alerts[-1].raised_at or trouble.onset
        if trouble.has_passed or not self._detector.rules.incidents.is_open or step - latest >= _WATCHED_STEPS:
            self._forget_trouble()
            return Verdict(trouble.onset)
        return None

    def _forget_trouble(self) -> None:
        self._trial, self._tried_at = None, None
        self._said.clear()

    # Trials.

    def _start_trial(self, trial: _Trial, step: int) -> None:
        snapshot = self._snapshots.best_for(self._detector.healthy_until)
        trial.present = self._take(step)
        try:
            self._snapshots.restore(snapshot)
        except SnapshotError:
            self._snapshots.restore(trial.present)
            raise

    def _abandon_trial(self, present: Snapshot) -> None:
        """The run has ended inside the trial's step. Several ranks restore together, but the others may be anywhere."""
        if self._ranks.size == 1:
            with suppress(Exception):
                self._snapshots.restore(present)
                return
        warn(
            f"The run ended at step {present.step} while recovery was testing older weights. The model still has "
            "those weights."
        )

    def _end_trial(self, step: int, trouble: Trouble) -> Verdict | None:
        assert self._trial is not None
        assert self._trial.present is not None
        situation, present, loss = self._trial.situation, self._trial.present, self._detector.trial_loss
        self._trial = None
        does_better = situation.snapshot_does_better(loss)
        verdict = self._rewind_if_possible(step, trouble, situation) if does_better else None
        if verdict is not None and verdict.rewind is not None:
            return verdict
        try:
            self._snapshots.restore(present)
        except SnapshotError:
            return self._rewind(
                step, trouble, stop_reason="the latest weights could not be restored after a trial step"
            )
        is_first, self._tried_at = self._tried_at is None, step - 1
        if does_better or loss is None or not is_first:
            return verdict
        good_step = self._snapshots.best_for(trouble.onset).step
        tried = f"the weights of step {good_step} do no better on the current batches (loss {loss:.3g})"
        if situation.may_be_data:
            self._say(f"the data changed at step {trouble.onset}: {tried}. Training continues.")
            return Verdict(trouble.onset, blames_data=True)
        self._say(f"training continues without a rewind, because {tried}.")
        return None

    # Going back.

    def _rewind(
        self, step: int, trouble: Trouble, *, stop_reason: str | None = None, max_lr: float | None = None
    ) -> Verdict | None:
        snapshot = self._snapshots.best_for(trouble.onset)
        is_good, restored = snapshot.is_good_for(trouble.onset), True
        damaged = self._saved_weights.measure()
        try:
            self._snapshots.restore(snapshot)
        except SnapshotError as error:
            restored, stop_reason = False, f"the weights may be only partly restored. {error}".rstrip(".")
        self._snapshots.drop_after(snapshot)
        if stop_reason is None:
            self._count += 1
            if max_lr is not None:
                self.rate.hold_to(max_lr)
            elif self.events and snapshot.step <= self.events[-1].to_step:  # the trouble has come back
                self.rate.multiply(self._settings.lr_factor)
        else:
            self.is_on = False
        self._forget_trouble()
        # A snapshot of nearly the same weights would hide that the trouble has come back.
        self._earliest = step + max(self._snapshots.margin, self._settings.every_n_steps // 2)
        snapshot.is_good = is_good
        first_spoiled = trouble.onset
        if restored:
            first_spoiled = self._saved_weights.first_spoiled(trouble, snapshot.step, damaged)
        if is_good:
            first_spoiled = max(first_spoiled, snapshot.step + 1)
        alert = next((each for each in trouble.alerts if each.kind == "non_finite"), trouble.alerts[0])
        event = RewindEvent(
            step=step,
            to_step=snapshot.step,
            alert=alert,
            lr_factor=float(self.rate.present_scale()),
            max_lr=None if self.rate.ceiling is None else self.rate.ceiling * self.rate.factor,
            onset=trouble.onset,
            spoiled_checkpoints=self._checkpoints.note_rewind(step, first_spoiled, is_good=is_good and restored),
            stop_reason=stop_reason,
            restored=restored,
        )
        if event.undoes(alert):
            event = replace(event, alert=with_ending(alert, "undone", step - alert.step))
        self.events.append(event)
        return Verdict(trouble.onset, rewind=event, baselines=snapshot.baselines)

    def _say(self, text: str, log: Callable[[str], None] = say) -> None:
        if self._ranks.rank == 0:
            log(f"HStats: {text}")

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except SetupError as error:
            if not self._has_started:
                raise
            self.switch_off(str(error))


def _modules(named: list[nn.Module], holders: Sequence[Any]) -> list[nn.Module]:
    """A callback may make its copy of the model at any time, so this is asked for each snapshot."""
    held = (value for holder in holders for value in getattr(holder, "__dict__", {}).values())
    return [*named, *(value for value in held if isinstance(value, nn.Module))]


def refuse_unserved(model: Parts, device_type: str) -> None:
    """Raise `SetupError` for a model that recovery cannot restore."""
    if model.sharding.hides_parameters or deepspeed.defines(model.root):
        unserved = "DeepSpeed"
    elif model.sharding.wrappers:
        unserved = "FSDP1 (`FullyShardedDataParallel`)"
    elif device_type == "xla":
        unserved = "XLA"
    else:
        return
    raise SetupError(
        f"`recovery` cannot restore a model under {unserved}. Use one device, DDP or FSDP2 (`fully_shard`, or "
        "Lightning's `ModelParallelStrategy`), or omit `recovery`."
    )
