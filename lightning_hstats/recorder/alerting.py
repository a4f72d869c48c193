"""From a window of merged signals to alerts that people are told of."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from lightning_hstats.distributed import Ranks
from lightning_hstats.errors import warn, without_credentials
from lightning_hstats.health.alerts import migration
from lightning_hstats.health.alerts.detector import Detector, News, Place
from lightning_hstats.health.recovery.checkpoints import last_before
from lightning_hstats.health.signals import culprit
from lightning_hstats.health.signals.collector import StepSummary
from lightning_hstats.health.signals.culprit import Change, Culprit
from lightning_hstats.monitors.base import Context
from lightning_hstats.monitors.spike_alerts import PERSISTENT, SpikeAlerts
from lightning_hstats.outputs.console import insist
from lightning_hstats.records.alerts import (
    ARMED_AT,
    Alert,
    Ending,
    Incident,
    Signals,
    describe,
    ending_in_words,
    headline,
)
from lightning_hstats.records.base import Record

AlertKey = tuple[int, str]
_ALONE_FACTOR = 3  # a rank is alone to blame if it moved so many times as far as any other


class Alerting:
    """The alerts of one run. For each window, call `judge`, then `elect_culprits` on all ranks, then `conclude`."""

    def __init__(self, settings: SpikeAlerts, detector: Detector, context: Context) -> None:
        self._settings, self.detector, self._context = settings, detector, context
        self._count = 0
        self._judged: Signals | None = None
        self._batches: dict[Any, list[dict[str, Any]]] = {}  # that are blamed by the alerts still to be told, by key
        self._held: list[str] | None = None  # the title and body that go out if the latest incident persists
        self._is_alone = False  # after an exception, each rank judges its own share

    def judge(self, signals: Signals | None, own_steps: Sequence[StepSummary]) -> dict[AlertKey, Culprit]:
        """Judge the steps, and return this rank's candidate for the culprit of each anomaly."""
        if signals is None:
            return {}
        ages = self.detector.rules.age + 1 + np.arange(len(signals.steps))
        judged = np.where(ages >= ARMED_AT, 2, 1).astype(np.int8)
        self._judged = replace(signals, judged=judged, ignored=self._settings.ignore)
        context, steps, candidates = self._context, {step.index: step for step in own_steps}, {}
        for anomaly in self.detector.judge(signals):
            if anomaly.kind != "resume" and anomaly.raised_at in steps:  # at an earlier onset, little had moved
                with suppress(Exception):  # an alert without a place is still an alert
                    signal = next(signal for signal in signals.declared if signal.name == anomaly.signal)
                    change = Change(signal, anomaly.layer, anomaly.value, anomaly.baseline)
                    if own := culprit.find(change, steps[anomaly.raised_at], context.ranks.rank, context.vocabulary):
                        candidates[anomaly.key] = own
        return candidates

    def conclude(self, culprits: dict[AlertKey, Culprit], *, holds_trouble: bool) -> list[Record]:
        """Tell what follows from `judge`. Return the records of that, and last the judged signals."""
        places = {key: self._place(blamed, is_drift=key[1] == "drift") for key, blamed in culprits.items()}
        if self._context.ranks.rank == 0:
            self._batches |= {key: culprits[key].batches for key in places if "batch_idx" in places[key].fields}
        records = self.tell(self.detector.conclude(places, holds_trouble=holds_trouble))
        judged, self._judged = self._judged, None
        return records if judged is None else [*records, replace(judged, alerts=self._count)]

    def tell(self, news: Iterable[News]) -> list[Record]:
        """Tell people of the detector's news, and return its records."""
        records: list[Record] = []
        for each in news:
            if isinstance(each, Incident):
                self._count += 1
                records.append(replace(each, alert=self._tell_alert(each.alert)))
            elif isinstance(each, Ending):
                self._tell_ending(each)
                records.append(each)
            elif PERSISTENT in self._settings.notify_on:
                self._send_held(", and it persists")
        return records

    def judge_alone(self, signals: Signals | None, own_steps: Sequence[StepSummary]) -> list[Record]:
        """After an exception, judge this rank's own signals. No other rank is waited for."""
        size, detector = self._context.ranks.size, self.detector
        if size > 1:  # one rank's share is noisier than the baseline, and its gradient norm is only a part
            self.detector, self._is_alone = deepcopy(detector), True
            self.detector.rules.sensitivity /= math.sqrt(size)
        records = self.conclude(self.judge(signals, own_steps), holds_trouble=False)
        records += self.tell(self.detector.finish())
        self.detector = detector
        if size > 1:
            return [record for record in records if not isinstance(record, Signals)]
        return [replace(each, alerts=self._count) if isinstance(each, Signals) else each for each in records]

    def state_dict(self) -> dict[str, Any]:
        state = self.detector.state_dict()
        if state["recent"]:  # an array would not load with `weights_only=True`
            state["recent"]["table"] = torch.from_numpy(state["recent"]["table"])
        state["private"] = state["judge"].pop("loud")  # token ids
        return state | {"version": migration.VERSION, "count": self._count, "held": self._held}

    def load_state_dict(self, state: dict[str, Any]) -> dict[str, Any] | None:
        """Return the state as migrated, or None if it cannot be read."""
        state = migration.migrated(state)
        if state["version"] > migration.VERSION:
            warn("The checkpoint's alert baselines are from a newer release, so they are reset.")
            return None
        if recent := state["recent"]:
            state = state | {"recent": recent | {"table": recent["table"].cpu().numpy()}}
        self.detector.load_state_dict(state | {"judge": state["judge"] | {"loud": state["private"]}})
        self._count, self._held = state["count"], state["held"]
        return state

    def _place(self, blamed: Culprit, *, is_drift: bool) -> Place:
        """Return as much of a culprit's place as the signal can tell."""
        fields = blamed.place | {"rank": blamed.rank}
        if is_drift or not blamed.in_batch:  # no batch is to blame
            fields = {name: fields[name] for name in ("rank", "host")}
        if blamed.shared and self._context.ranks.size > 1:
            fields = {name: fields[name] for name in ("epoch", "batch_idx") if name in fields}
        return Place(fields, blamed.rank if blamed.alone else None)

    def _tell_alert(self, alert: Alert) -> Alert:
        """Return the alert as it was told, with its checkpoint and the path of its saved batch."""
        teller = self._context.teller
        if self._context.ranks.rank > 0:
            if self._is_alone:
                teller.print("alert", self._with_checkpoint(alert))
            return alert
        batches = self._batches.pop(alert.key, [])
        alert = teller.with_saved_batches(self._with_checkpoint(alert), batches if alert.batch_idx is not None else [])
        self.detector.amend(alert)
        self._held = [f"{teller.title}: {headline(alert)}", teller.signed(describe(alert, text=False))]
        if alert.kind in self._settings.notify_on:
            self._send_held("")
        teller.tell("alert", alert, self._settings.on_alert)
        return alert

    def _tell_ending(self, ending: Ending) -> None:
        if self._context.ranks.rank == 0 and ending.ended == "passed":  # an alert reads as if it lasts
            words = ending_in_words(ending.ended, ending.ended_after)
            insist(f"{self._context.teller.title}: the alert of step {ending.onset} {words}.")

    def _send_held(self, addition: str) -> None:
        if self._held is not None:
            (title, body), self._held = self._held, None
            self._context.teller.notify(title + addition, body)

    def _with_checkpoint(self, alert: Alert) -> Alert:
        known = self._context.checkpoints
        checkpoint, summary = last_before(known, alert.step), alert.summary
        if alert.cause not in ("resume", "data") and (alert.step - 1, checkpoint) in known:
            summary += " The latest checkpoint contains the weights that this step ran on, so an older one is safer."
        return replace(alert, checkpoint=checkpoint and without_credentials(checkpoint), summary=summary)


def elect_culprits(candidates: dict[AlertKey, Culprit], ranks: Ranks) -> dict[AlertKey, Culprit]:
    """Return for each alert the candidate of the rank that moved most. Without any, it costs one small collective."""
    culprits: dict[AlertKey, Culprit] = {}
    (any_candidate,) = ranks.any(bool(candidates))
    while any_candidate:
        key = ranks.elect(next(iter(candidates), None))
        if key is None:
            break
        own = candidates.pop(key, None)
        moved = 0.0 if own is None else own.moved
        winner = ranks.elect(own, moved)
        assert winner is not None
        has_lost = own is not None and winner.rank != ranks.rank
        runner_up = ranks.elect(moved if has_lost else None, moved)
        culprits[key] = replace(winner, alone=runner_up is not None and runner_up < winner.moved / _ALONE_FACTOR)
    return culprits
