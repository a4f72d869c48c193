"""A run in a few facts, for the overview and the report."""

import time
from dataclasses import asdict
from typing import Any

from lightning_hstats.dashboard.runs import Shown
from lightning_hstats.figures.style import number, visible
from lightning_hstats.records.base import Start
from lightning_hstats.records.jsd import JSDSnapshot
from lightning_hstats.records.loss import LossCurve, PowerLaw
from lightning_hstats.records.storage.fields import fields

_LISTED_REWINDS = 8


def summarise(run: Shown) -> dict[str, Any]:
    """Gather what ``report --json`` prints for a run."""
    history, verdict = run.history, run.verdict
    jsd = fields(
        history.of(JSDSnapshot)[-1:], "deep_thinking_ratio", "settling_depth", "supervised_deep_thinking_ratio"
    )
    starts = [start for start in run.run.starts if start.stage == "fit"] if run.run else []
    return {
        "run": run.label,
        "run_id": history.entries[0].origin.run_id,
        "name": history.entries[0].origin.name,
        "status": verdict.status,
        "level": verdict.level,
        "verdict": verdict.text,
        "judged": verdict.judged,
        "ended": run.state,
        "error": run.run.error if run.run else None,
        "last_time": run.run.last_time if run.run else history.entries[-1].time,
        "last_step": max((entry.step for entry in history.entries if entry.kind != Start.KIND), default=None),
        "restarts": max(len(starts) - 1, 0),
        "blocks": len(starts[-1].blocks) if starts else None,
        "parameters": starts[-1].parameters if starts else None,
        "alerts": [asdict(alert) for _, alert, abandoned in run.alerts if not (abandoned and run.run)],
        "abandoned_alerts": [asdict(alert) for _, alert, abandoned in run.alerts if abandoned and run.run],
        "rewinds": [asdict(event) for event in history.rewinds],
        "gave_up": history.gave_up and asdict(history.gave_up),
        "non_finite_since": verdict.non_finite_since,
        "loss": _losses(run),
        "deep_thinking_ratio": jsd[0][1] if jsd else None,
        "settling_depth": jsd[0][2] if jsd else None,
        "supervised_deep_thinking_ratio": jsd[0][3] if jsd else None,
        "jsd_step": jsd[0][0].step if jsd else None,
        "skipped": run.run.skipped if run.run else [],
    }


def _losses(run: Shown) -> dict[str, Any]:
    """Give each split's latest loss. A mean from before the loss broke, or of its finite part, is withheld."""
    curves, since, found = run.snapshots(LossCurve), run.verdict.non_finite_since, {}
    latest = {entry.series: entry for entry in curves.items}
    for entry, mean, fit, no_fit, broken in fields(latest.values(), "mean", "fit", "no_fit", "non_finite"):
        if broken or since is not None:
            mean, fit, no_fit = None, None, "the loss is not finite"
        over = curves.only("train").window(entry.step) if entry.series == "train" else f"step {entry.step:,}"
        curve = {"mean": mean, "fit": fit and asdict(fit), "no_fit": no_fit}
        found[entry.series] = {"step": entry.step, "over": over, "non_finite": broken, **curve}
    return found


def state(summary: dict[str, Any]) -> str:
    """Say how a run ended."""
    return visible(f"{summary['ended']} ({summary['error']})" if summary["error"] else summary["ended"])


def moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(seconds))


def facts(summary: dict[str, Any]) -> list[tuple[str, str]]:
    """Put the rest of a summary as labels and values."""
    rows = [("state", state(summary)), ("last record", moment(summary["last_time"]))]
    if summary["last_step"] is not None:
        rows.append(("last step", f"{summary['last_step']:,}"))
    rows.append(("judged", summary["judged"]))
    if summary["restarts"]:
        rows.append(("restarts", str(summary["restarts"])))
    for event in summary["rewinds"][-_LISTED_REWINDS:]:
        rate = f", rate × {event['lr_factor']:.3g}" * (event["lr_factor"] != 1)
        rows.append((f"rewind at step {event['step']:,}", f"to step {event['to_step']:,}{rate}"))
    if summary["blocks"]:
        rows.append(("model", f"{summary['blocks']} blocks, {summary['parameters']:,} parameters"))
    if summary["non_finite_since"] is not None:
        return [*rows, ("loss", f"not finite since step {summary['non_finite_since']:,}")]
    for split, curve in summary["loss"].items():
        fit = f"L(T) = {PowerLaw(**curve['fit']).formula}" if curve["fit"] else "no fit"
        value = f"{number(curve['mean'])} nats; {fit}, {'mean over' if split == 'train' else 'at'} {curve['over']}"
        broken = f"not finite for {curve['non_finite']:,} predictions, {curve['over']}"
        rows.append((visible(f"{split} loss"), broken if curve["non_finite"] else value))
    if summary["deep_thinking_ratio"] is not None:
        depth = f"settling depth {number(summary['settling_depth'])}, at step {summary['jsd_step']:,}"
        ratio, supervised = number(summary["deep_thinking_ratio"]), summary["supervised_deep_thinking_ratio"]
        ratio = ratio if supervised is None else f"{number(supervised)} over supervised tokens, {ratio} over all"
        rows.append(("deep-thinking ratio", f"{ratio}; {depth}"))
    return rows


def row(run: Shown) -> dict[str, Any]:
    """Give a run's line in the table of all runs."""
    summary = summarise(run)
    split = next((name for name in ("train", *summary["loss"]) if name in summary["loss"]), "")
    curve = summary["loss"].get(split)
    loss = "–" if curve is None else visible(f"{number(curve['mean'])} ({split}, {curve['over']})")
    broken = summary["non_finite_since"] is not None or (curve and curve["non_finite"])
    last = "–" if summary["last_step"] is None else f"{summary['last_step']:,}"
    cells = [state(summary), last, "not finite" if broken else loss, moment(summary["last_time"])]
    return {"level": summary["level"], "verdict": summary["verdict"], "cells": cells}
