"""A run in a few facts, for the overview and the report."""

import math
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

from lightning_hstats.dashboard.losses import LatestLoss, latest_losses
from lightning_hstats.dashboard.runs import Shown
from lightning_hstats.figures.style import counted, number, visible
from lightning_hstats.records.base import Start
from lightning_hstats.records.findings import Finding
from lightning_hstats.records.hyperparameters import without_secrets
from lightning_hstats.records.jsd import JSDSnapshot
from lightning_hstats.records.reading.sweeps import Departure
from lightning_hstats.records.storage.fields import fields
from lightning_hstats.records.views.jsd import ratio_in_words

_LISTED_REWINDS = 8
_LONG_KEY = 20  # characters
_DEPTH_FIELDS = ("deep_thinking_ratio", "settling_depth", "supervised_deep_thinking_ratio")


def summarise(run: Shown) -> dict[str, Any]:
    """Gather what ``report --json`` prints for a run."""
    history, verdict, origin = run.history, run.verdict, run.history.entries[0].origin
    return {
        "run": visible(run.run.key) if run.run else run.label,
        "label": run.label,
        "hyperparameters": without_secrets(run.run.hyperparameters) if run.run else {},
        "run_id": origin.run_id,
        "name": origin.name,
        "status": verdict.status,
        "level": verdict.level,
        "verdict": verdict.text,
        "judged": verdict.judged,
        "ended": run.state,
        "error": history.end.error if history.end else None,
        "silent": verdict.silent,
        "last_time": run.last_time,
        "last_step": _last_step(run),
        "restarts": max(len(run.fits) - 1, 0),
        "blocks": len(run.fits[-1].blocks) if run.fits else None,
        "parameters": run.fits[-1].parameters if run.fits else None,
        "findings": [asdict(finding) for finding in history.findings],
        "checks": {"passed": history.checks.passed, "not_made": history.checks.not_made},
        "alerts": [asdict(shown.alert) for shown in run.alerts if not shown.abandoned],
        "abandoned_alerts": [asdict(shown.alert) for shown in run.alerts if shown.abandoned],
        "rewinds": [asdict(event) for event in history.rewinds],
        "gave_up": history.gave_up and asdict(history.gave_up),
        "non_finite_since": verdict.non_finite_since,
        "loss": {split: asdict(loss) for split, loss in latest_losses(run).items()},
        "validation": {split: asdict(each) for split, each in history.validation.items()},
        **_depth(run),
        "skipped": run.run.skipped if run.run else [],
    }


def errors_first(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: finding.severity != "error")


def moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(seconds))


def facts(run: Shown) -> list[tuple[str, str]]:
    """Put what the verdict does not say as labels and values."""
    rows = [("state", _state(run)), ("last record", moment(run.last_time))]
    if run.run and run.run.label != run.run.key:
        rows.append(("folder", visible(run.run.key)))
    last_step = _last_step(run)
    if run.history.has_steps and last_step is not None:
        rows.append(("last step", f"{last_step:,}"))
    if run.history.trained:
        rows.append(("checked for anomalies", run.verdict.judged))
    if len(run.fits) > 1:
        rows.append(("restarts", str(len(run.fits) - 1)))
    for event in run.history.rewinds[-_LISTED_REWINDS:-1]:  # the verdict has the last
        rate = "" if event.lr_factor == 1 else f", learning rate × {event.lr_factor:.3g}"
        rows.append((f"rewind at step {event.step:,}", f"to step {event.to_step:,}{rate}"))
    if run.fits:
        rows.append(("model", f"{counted(len(run.fits[-1].blocks), 'block')}, {run.fits[-1].parameters:,} parameters"))
    if run.verdict.non_finite_since is not None:
        return [*rows, ("loss", "not finite")]
    rows += _loss_rows(run)
    depth = _depth(run)
    if depth["jsd_step"] is not None and math.isfinite(depth["deep_thinking_ratio"]):
        ratio = ratio_in_words(depth["deep_thinking_ratio"], depth["supervised_deep_thinking_ratio"])
        when = f" (step {depth['jsd_step']:,})" if run.history.has_steps else ""
        rows += [("deep-thinking ratio", f"{ratio}{when}"), ("settling depth", number(depth["settling_depth"]))]
    return rows


def row(run: Shown) -> dict[str, Any]:
    """Give a run's line in the table of all runs. Each cell has a text, a tooltip and a value to sort by."""
    last_step = _last_step(run) if run.history.has_steps else None
    differing = visible(_short_departures(run.departures))
    cells = [
        _loss_cell(run),
        _cell("–" if last_step is None else f"{last_step:,}", last_step),
        _cell(_state(run), _state(run)),
        _cell(time.strftime("%b %d %H:%M", time.localtime(run.last_time)), run.last_time, moment(run.last_time)),
        _cell(differing, differing or None, "\n".join(departures_in_words(run))),
    ]
    return {"level": run.verdict.level, "verdict": run.verdict.brief, "details": run.verdict.text, "cells": cells}


def departures_in_words(run: Shown) -> list[str]:
    return [
        visible(str(each) if each.usual is None else f"{each} (most runs: {each.usual})") for each in run.departures
    ]


def _cell(text: str, sort_by: float | str | None, hint: str = "") -> dict[str, Any]:
    return {"text": text, "sort_by": sort_by, "hint": hint}


def _loss_cell(run: Shown) -> dict[str, Any]:
    losses = latest_losses(run)
    split = "train" if "train" in losses else next(iter(losses), None)
    mean = losses[split].mean if split else None
    if split is None or mean is None or not math.isfinite(mean):
        return _cell("not finite" if split or run.verdict.non_finite_since is not None else "–", None)
    text = number(mean) if split == "train" else f"{number(mean)} ({split})"
    return _cell(visible(text), mean, visible(", ".join(filter(None, [f"{split} loss", losses[split].over]))))


def _short_departures(departures: Sequence[Departure]) -> str:
    """Leave out the prefixes of long keys, such as "trainer.", where the rest is unambiguous."""
    endings = [each.key.rpartition(".")[2] for each in departures]
    counts = Counter(endings)
    return ", ".join(
        str(each._replace(key=ending) if len(each.key) > _LONG_KEY and counts[ending] == 1 and "_" in ending else each)
        for each, ending in zip(departures, endings, strict=True)
    )


def _last_step(run: Shown) -> int | None:
    return max((entry.step for entry in run.history.entries if entry.kind != Start.KIND), default=None)


def _depth(run: Shown) -> dict[str, Any]:
    """Read the latest JSD snapshot's headline values, and its step."""
    for entry, *values in fields(run.history.of(JSDSnapshot)[-1:], *_DEPTH_FIELDS):
        return dict(zip(_DEPTH_FIELDS, values, strict=True)) | {"jsd_step": entry.step}
    return dict.fromkeys([*_DEPTH_FIELDS, "jsd_step"])


def _state(run: Shown) -> str:
    return "silent" if run.verdict.silent else run.state


def _loss_rows(run: Shown) -> list[tuple[str, str]]:
    """Where the run trains on another loss than ours, theirs is "the loss", and ours is named for what it is."""
    rows = []
    for split, loss in sorted(latest_losses(run).items(), key=lambda pair: pair[1].is_cross_entropy):
        ours = loss if loss.is_cross_entropy else loss.next_token
        if not loss.is_cross_entropy:
            rows.append((f"{split} loss", _loss_in_words(loss)))
        if ours is not None:
            name = "cross-entropy" if "not causal" in (ours.no_fit or "") else "next-token loss"
            rows.append((f"{split} {name if run.history.has_other_objective else 'loss'}", _loss_in_words(ours)))
        if loss.fit and not run.history.trained:  # what inspected models are compared by
            rows.append((f"{split} loss by position", loss.fit.formula))
    return [(visible(label), words) for label, words in rows]


def _loss_in_words(loss: LatestLoss) -> str:
    if loss.non_finite:
        return ", ".join(filter(None, [f"not finite for {loss.non_finite:,} predictions", loss.over]))
    if loss.mean is None:
        return f"not finite in {loss.over}"
    mean = f"{number(loss.mean)} nats" if loss.is_cross_entropy else number(loss.mean)
    return f"{mean} ({loss.over})" if loss.over else mean
