"""The signals around an alert's onset."""

from typing import Any

import numpy as np

from lightning_hstats.outputs.figures.scale import linear, logarithmic, whole
from lightning_hstats.outputs.figures.sheet import BLUE, INK, RAMP, RED, TOP, Key, Panel, Sheet, legend_height
from lightning_hstats.outputs.text import alert_title
from lightning_hstats.records.alerts import Incident
from lightning_hstats.records.base import shown_layers

_NAMES = {
    "norm": "typical norm",
    "jump": "typical token jump",
    "norm_max": "largest norm",
    "jump_max": "largest token jump",
    "first_norm": "first token's norm",
    "loss": "loss",
    "grad_norm": "gradient norm",
    "learning_rate": "learning rate",
}
_USUAL = ("norm", "jump", "norm_max", "loss", "grad_norm", "learning_rate")
_ONSET = {"color": INK, "linestyle": "--", "linewidth": 0.8}
_NOT_FINITE = {"color": INK, "marker": "x", "markersize": 4, "markeredgewidth": 1, "linestyle": ""}
_PITCH = 1.45


def alert_signals(record: Incident) -> Sheet:
    """The alert's own signal first, then the usual ones. The block that moved first stands out."""
    alert, signals = record.alert, record.signals
    series = signals.per_layer | {name: values[:, None] for name, values in signals.per_step.items()}
    names = [name for name in dict.fromkeys([alert.signal, *_USUAL]) if name in series]
    names = [name for name in names if not np.isnan(series[name]).all()][:6]
    layers = max((series[name].shape[1] for name in names if name in signals.per_layer), default=0)
    styles: dict[int, dict[str, Any]] = {
        layer: {"color": RAMP(layer / max(layers - 1, 1)), "linewidth": 1.0} for layer in shown_layers(layers, 5)
    }
    if alert.layer is not None and alert.layer < layers:
        styles[alert.layer] = {"color": RED, "linewidth": 1.6, "zorder": 2.5}
    keys = [Key(f"block {layer}", style) for layer, style in sorted(styles.items())] + [Key("onset", _ONSET)]
    if any(np.isinf(series[name]).any() for name in names):
        keys.append(Key("not finite", _NOT_FINITE))

    rows = -(-len(names) // 2)
    sheet = Sheet(TOP + 0.2 + rows * _PITCH + legend_height(len(keys), 4), alert_title(alert), _culprit(record))
    first, last = min(signals.steps.min(initial=alert.step), alert.step), signals.steps.max(initial=alert.step)
    room = max(0.03 * (last - first), 0.5)
    for index, name in enumerate(names):
        values = series[name]
        chosen = styles if name in signals.per_layer else {0: {"color": BLUE, "linewidth": 1.2}}
        lines = [(values[:, column], style) for column, style in chosen.items() if column < values.shape[1]]
        finite = np.concatenate([line[np.isfinite(line)] for line, _ in lines])
        wide = finite.size and 0 < finite.min() < finite.max() / 8
        y = logarithmic([finite], margin=0.08, most=4) if wide else linear([finite], margin=0.08, most=4)
        x = whole(first - room, last + room, "training step" if index >= len(names) - 2 else "", most=4)
        left, top = 0.7 + index % 2 * 3.1, TOP + 0.18 + index // 2 * _PITCH
        panel = Panel(sheet, (left, top, left + 2.4, top + 1), x, y)
        sheet.text(left, top - 0.1, _NAMES.get(name, name) + (" (log scale)" if wide else ""), size=9)
        panel.upright(alert.step, **_ONSET)
        for line, style in lines:
            panel.line(signals.steps, line, marker="o" if len(line) <= 12 else "", markersize=3, **style)
        broken = signals.steps[np.isinf(values).any(1)]
        panel.dots(broken, np.full(len(broken), y.high), zorder=4, **_NOT_FINITE)
    sheet.legend(keys, 4)
    return sheet


def _culprit(record: Incident) -> str:
    """Without training text, since figures go to other loggers' servers."""
    alert = record.alert
    places = {"rank": alert.rank, "epoch": alert.epoch, "batch": alert.batch_idx, "row": alert.sample}
    places |= {"position": alert.position, "token id": alert.token_id}
    where = ", ".join(f"{name} {value}" for name, value in places.items() if value is not None)
    return f"Raised at step {record.step:,}" + (f"; {where}." if where else ".")
