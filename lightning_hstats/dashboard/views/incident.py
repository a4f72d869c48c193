"""One alert: its text, and its signals around the onset."""

import zlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from lightning_hstats.dashboard import plots, summary
from lightning_hstats.dashboard.cards import Card, Choices, Content
from lightning_hstats.dashboard.runs import Shown
from lightning_hstats.records.alerts import Alert, Incident, Signals, headline, place, plain
from lightning_hstats.records.base import shown_layers
from lightning_hstats.records.events import Entry

TITLE = "Alert"
GUIDE = "The dashed line is the onset. Look for the lowest block that moves there, and for whether the loss follows."
MISSING = "This alert is no longer in the logs."

SIGNALS = {
    "norm": "typical norm",
    "norm_max": "largest norm",
    "jump": "typical token jump",
    "jump_max": "largest token jump",
    "first_norm": "first token's norm",
}
_PER_STEP = {"loss": "loss", "grad_norm": "gradient norm", "learning_rate": "learning rate"}


def alert_key(entry: Entry) -> str:
    """Names an alert for as long as its file exists."""
    return f"{zlib.crc32(ascii(entry.file.path).encode()):x}-{entry.start}"


def cards(runs: Sequence[Shown], choices: Choices) -> Iterator[Card]:
    for run in runs:
        for entry, alert, abandoned in summary.alerts_of(run):
            if alert_key(entry) == choices.query.get("alert"):
                yield card(run, entry, alert, abandoned)


def card(run: Shown, entry: Entry, alert: Alert, abandoned: bool, *, brief: bool = False) -> Card:
    """``brief`` leaves out the figure."""
    title = headline(alert) + (" (abandoned by a rollback)" if abandoned else "")
    return Card(title, partial(_content, entry, brief), run, wide=True)


def _content(entry: Entry, brief: bool) -> Content:
    incident: Incident = entry.packed().get()
    alert = incident.alert
    facts = {
        "value": None if alert.value is None else plots.number(alert.value),
        "baseline": None if alert.baseline is None else plots.number(alert.baseline),
        "raised at step": alert.raised_at,
        **place(alert),
        "learning rate": None if alert.learning_rate is None else plots.number(alert.learning_rate),
        "last checkpoint before it": alert.checkpoint or "none",
        "saved batch": alert.batch_file,
    }
    return {
        "verdict": alert.summary and {"status": "alerts", "text": plain(alert.summary)},
        "text": alert.text and [plain(part) for part in alert.text],
        "facts": [(name, plain(str(value))) for name, value in facts.items() if value is not None],
        "figure": None if brief else signals_figure(incident.signals, alert),
    }


def signals_figure(signals: Signals, alert: Alert | None = None) -> plots.Figure:
    """A panel per signal, with the one that raised the alert on top."""
    own = [alert.signal] if alert else []
    measured = signals.per_layer | signals.per_step
    names = [n for n in dict.fromkeys([*own, "norm", *_PER_STEP]) if n in measured and not np.isnan(measured[n]).all()]
    weights = np.array([2.0 if name in signals.per_layer else 1.0 for name in names])
    tops = 1 - (np.cumsum(weights) - weights) / weights.sum()
    traces, axes = [], {}
    shapes: list[dict[str, Any]] = []
    for row, name in enumerate(names):
        values, panel = measured[name], f"y{row + 1 if row else ''}"
        label = plots.text((SIGNALS | _PER_STEP).get(name, name))
        if values.ndim == 1:
            traces.append(plots.line(signals.steps, values, label, None, yaxis=panel, showlegend=False))
        else:
            blocks, culprit = values.shape[1], alert and alert.layer
            first = not any(earlier in signals.per_layer for earlier in names[:row])
            for block in [b for b in range(blocks) if b == culprit or b in shown_layers(blocks, 8)]:
                style = {"color": plots.ALERT, "width": 3} if block == culprit else {"color": plots.ramp(block, blocks)}
                more = {"line": {"width": 1.3} | style, "legendgroup": str(block), "showlegend": first}
                traces.append(plots.line(signals.steps, values[:, block], f"block {block}", None, yaxis=panel) | more)
        finite = values[np.isfinite(values)]
        wide = bool(finite.size and finite.min() > 0 and finite.max() > 10 * finite.min())
        domain = [max(tops[row] - weights[row] / weights.sum() + 0.04, 0), tops[row]]
        axes[f"yaxis{panel[1:]}"] = plots.axis(label.replace(" ", "<br>", 1), log=wide, domain=domain, nticks=5)
        if finite.size and finite.min() == finite.max() > 0:  # Plotly would pad a constant by 1 either way
            axes[f"yaxis{panel[1:]}"]["range"] = [0, 2 * float(finite.max())]
    broken = [np.isinf(values).reshape(len(signals.steps), -1).any(1) for values in measured.values() if values.size]
    for step in signals.steps[np.any(broken, axis=0)][:50] if broken else ():
        band = {"x0": step - 0.5, "x1": step + 0.5, "yref": "paper", "y0": 0, "y1": 1, "line": {"width": 0}}
        legend = {"name": "not finite", "showlegend": not shapes}
        shapes.append({"type": "rect", "fillcolor": "#ff2fd0", "opacity": 0.25, **band, **legend})
    if alert:
        shapes.append(plots.upright(alert.step, "onset", plots.ALERT, "dash"))
    x = plots.axis("step", anchor=f"y{len(names)}" if len(names) > 1 else "y", tickformat=",d")
    return plots.figure(traces, x, {}, shapes=shapes, height=130 + 72 * int(weights.sum()), **axes)
