"""A run in a few facts, for the overview and the report."""

from dataclasses import asdict
from typing import Any

from lightning_hstats.dashboard.runs import Shown
from lightning_hstats.figures.style import number
from lightning_hstats.records.alerts import ARMED_AT, Alert, Signals, headline, plain
from lightning_hstats.records.base import Start
from lightning_hstats.records.fields import fields
from lightning_hstats.records.jsd import JSDSnapshot
from lightning_hstats.records.loss import LossCurve, PowerLaw

_WITHOUT_ALERTS = {
    "healthy": "No alerts.",
    "warming_up": f"No non-finite values. Spikes, drops and drift are judged from the {ARMED_AT}th step on.",
    "incomplete": "No alerts among the records that could be read, but some could not.",
    "unwatched": "Not judged: SpikeAlerts has logged nothing.",
}


def summarise(run: Shown) -> dict[str, Any]:
    """What ``report --json`` prints for a run."""
    alerts = run.alerts
    kept = [alert for _, alert, abandoned in alerts if not abandoned or run.run is None]
    latest = {entry.series: entry for entry in run.of(LossCurve)}
    jsd = fields(run.of(JSDSnapshot)[-1:], "deep_thinking_ratio", "settling_depth")
    starts = [start for start in run.run.starts if start.stage == "fit"] if run.run else []
    return {
        "run": run.label,
        "run_id": run.history.entries[0].origin.run_id,
        "name": run.history.entries[0].origin.name,
        "status": "alerts" if kept else _status_without_alerts(run),
        "last_step": max((entry.step for entry in run.history.entries if entry.kind != Start.KIND), default=None),
        "restarts": max(len(starts) - 1, 0),
        "blocks": len(starts[-1].blocks) if starts else None,
        "parameters": starts[-1].parameters if starts else None,
        "alerts": [asdict(alert) for alert in kept],
        "abandoned_alerts": [asdict(alert) for _, alert, abandoned in alerts if abandoned and run.run],
        "loss": {
            entry.series: {"step": entry.step, "mean": mean, "fit": fit and asdict(fit), "no_fit": no_fit}
            for entry, mean, fit, no_fit in fields(latest.values(), "mean", "fit", "no_fit")
        },
        "deep_thinking_ratio": jsd[0][1] if jsd else None,
        "settling_depth": jsd[0][2] if jsd else None,
        "skipped": run.run.skipped if run.run else [],
    }


def _status_without_alerts(run: Shown) -> str:
    signals = run.of(Signals)
    if run.run and run.run.skipped:
        return "incomplete"
    if not signals:
        return "unwatched"
    first = next((int(steps[0]) for _, steps in fields(signals[:1], "steps")), signals[0].step)
    return "healthy" if signals[-1].step - first + 1 >= ARMED_AT else "warming_up"


def verdict(summary: dict[str, Any]) -> str:
    """Is the run healthy, in a sentence."""
    alerts, abandoned = summary["alerts"], summary["abandoned_alerts"]
    if alerts:
        first = headline(Alert(**alerts[0]))
        said = f"1 alert: {first}." if len(alerts) == 1 else f"{len(alerts):,} alerts. The first: {first}."
    else:
        said = _WITHOUT_ALERTS[summary["status"]]
    return said + (f" {len(abandoned):,} abandoned by a rollback." if abandoned else "")


def facts(summary: dict[str, Any]) -> list[tuple[str, str]]:
    """The rest of a summary, as labels and values."""
    rows = []
    if summary["last_step"] is not None:
        rows.append(("last step", f"{summary['last_step']:,}"))
    if summary["restarts"]:
        rows.append(("restarts", str(summary["restarts"])))
    if summary["blocks"]:
        rows.append(("model", f"{summary['blocks']} blocks, {summary['parameters']:,} parameters"))
    for split, curve in summary["loss"].items():
        fit = f"L(T) = {PowerLaw(**curve['fit']).formula}" if curve["fit"] else "no fit"
        rows.append((plain(f"{split} loss"), f"{number(curve['mean'])} nats; {fit}"))
    if summary["deep_thinking_ratio"] is not None:
        depth = number(summary["settling_depth"])
        rows.append(("deep-thinking ratio", f"{number(summary['deep_thinking_ratio'])}; settling depth {depth}"))
    return rows
