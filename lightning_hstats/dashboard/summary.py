"""A run in a few facts, for the overview and the report."""

import math
import time
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from lightning_hstats.dashboard.losses import LatestLoss, latest_losses
from lightning_hstats.dashboard.runs import Shown
from lightning_hstats.figures.style import number, visible
from lightning_hstats.records.base import End, Start
from lightning_hstats.records.findings import Finding
from lightning_hstats.records.hyperparameters import without_secrets
from lightning_hstats.records.jsd import JSDSnapshot
from lightning_hstats.records.reading.sweeps import short_list
from lightning_hstats.records.storage.fields import fields
from lightning_hstats.records.views.jsd import ratio_in_words

_LISTED_REWINDS = 8
_LISTED_HYPERPARAMETERS, _HYPERPARAMETERS_IN_TABLE = 20, 4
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
    if run.hyperparameters:
        rows.append(("differs in", visible(short_list(run.hyperparameters, _LISTED_HYPERPARAMETERS))))
    last_step = _last_step(run)
    if run.history.has_steps and last_step is not None:
        rows.append(("last step", f"{last_step:,}"))
    if run.history.trained:
        rows.append(("judged", run.verdict.judged))
    if len(run.fits) > 1:
        rows.append(("restarts", str(len(run.fits) - 1)))
    for event in run.history.rewinds[-_LISTED_REWINDS:]:
        rate = "" if event.lr_factor == 1 else f", rate × {event.lr_factor:.3g}"
        rows.append((f"rewind at step {event.step:,}", f"to step {event.to_step:,}{rate}"))
    if run.fits:
        rows.append(("model", f"{len(run.fits[-1].blocks)} blocks, {run.fits[-1].parameters:,} parameters"))
    if run.verdict.non_finite_since is not None:
        return [*rows, ("loss", f"not finite since step {run.verdict.non_finite_since:,}")]
    rows += _loss_rows(run)
    depth = _depth(run)
    if depth["jsd_step"] is not None and math.isfinite(depth["deep_thinking_ratio"]):
        ratio = ratio_in_words(depth["deep_thinking_ratio"], depth["supervised_deep_thinking_ratio"])
        when = f", at step {depth['jsd_step']:,}" if run.history.has_steps else ""
        rows.append(("deep-thinking ratio", f"{ratio}; settling depth {number(depth['settling_depth'])}{when}"))
    return rows


def row(run: Shown) -> dict[str, Any]:
    """Give a run's line in the table of all runs: its cells, and for each what it is sorted by."""
    losses, last_step = latest_losses(run), _last_step(run)
    split = "train" if "train" in losses else next(iter(losses), None)
    if run.verdict.non_finite_since is not None or (split and losses[split].mean is None):
        loss, mean = "not finite", None
    elif split is None:
        loss, mean = "–", None
    else:
        mean = losses[split].mean
        loss = visible(f"{number(mean)} ({', '.join(filter(None, [split, losses[split].over]))})")
    step = f"{last_step:,}" if run.history.has_steps and last_step is not None else "–"
    differing = visible(short_list(run.hyperparameters, _HYPERPARAMETERS_IN_TABLE))
    return {
        "level": run.verdict.level,
        "verdict": run.verdict.brief,
        "cells": [_state(run), step, loss, moment(run.last_time), differing],
        "sort_by": [
            _state(run),
            last_step,
            mean if mean is not None and math.isfinite(mean) else None,
            run.last_time,
            differing or None,
        ],
    }


def _last_step(run: Shown) -> int | None:
    return max((entry.step for entry in run.history.entries if entry.kind != Start.KIND), default=None)


def _depth(run: Shown) -> dict[str, Any]:
    """Read the latest JSD snapshot's headline values, and its step."""
    for entry, *values in fields(run.history.of(JSDSnapshot)[-1:], *_DEPTH_FIELDS):
        return dict(zip(_DEPTH_FIELDS, values, strict=True)) | {"jsd_step": entry.step}
    return dict.fromkeys([*_DEPTH_FIELDS, "jsd_step"])


def _state(run: Shown) -> str:
    end: End | None = run.history.end
    if run.verdict.silent:
        return "silent"
    return visible(f"{run.state} ({end.error})") if end and end.error else run.state


def _loss_rows(run: Shown) -> list[tuple[str, str]]:
    """Where the run trains on another loss than ours, theirs is "the loss", and ours is named for what it is."""
    rows = []
    for split, loss in sorted(latest_losses(run).items(), key=lambda pair: pair[1].is_cross_entropy):
        ours = loss if loss.is_cross_entropy else loss.next_token
        if not loss.is_cross_entropy:
            rows.append((f"{split} loss", _loss_in_words(split, loss)))
        if ours is not None:
            name = "cross-entropy" if "not causal" in (ours.no_fit or "") else "next-token loss"
            rows.append((f"{split} {name if run.history.has_other_objective else 'loss'}", _loss_in_words(split, ours)))
    return [(visible(label), words) for label, words in rows]


def _loss_in_words(split: str, loss: LatestLoss) -> str:
    if loss.non_finite:
        return ", ".join(filter(None, [f"not finite for {loss.non_finite:,} predictions", loss.over]))
    if loss.mean is None:
        return f"not finite in {loss.over}"
    if not loss.is_cross_entropy:
        return f"{number(loss.mean)}, the step's own, mean over {loss.over}"
    fit = f"L(T) = {loss.fit.formula}" if loss.fit else "no fit"
    if not loss.over:
        return f"{number(loss.mean)} nats; {fit}"
    return f"{number(loss.mean)} nats; {fit}, {'mean over' if split == 'train' else 'at'} {loss.over}"
