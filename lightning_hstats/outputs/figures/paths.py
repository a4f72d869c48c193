"""Token paths in the principal planes, and their distance to the last state."""

import numpy as np

from lightning_hstats.outputs.figures.lettering import token_label
from lightning_hstats.outputs.figures.scale import Scale, logarithmic, number, whole
from lightning_hstats.outputs.figures.sheet import (
    GREY,
    INK,
    RAMP,
    RED,
    TOP,
    Key,
    Panel,
    Sheet,
    legend_height,
)
from lightning_hstats.records.base import shown_layers
from lightning_hstats.records.trajectories import Paths

_POINT = {"recurrence": "call of the block", "depth": "block", "training": "training step"}
_SIDE, _GAP, _LEFT = 1.32, 0.08, 1.2
_CENTRE = {"color": GREY, "marker": "+", "markersize": 8, "markeredgewidth": 1, "linestyle": ""}
_FIRST = {
    "marker": "o",
    "markersize": 6,
    "markerfacecolor": "none",
    "markeredgewidth": 1,
    "linestyle": "",
    "color": INK,
}
_LAST = {"color": RED, "marker": "*", "markersize": 9, "linestyle": ""}


def path_grid(record: Paths) -> Sheet:
    """A row per token, and a column per pair of components."""
    tokens, points, components = record.projected.shape
    rows, columns = shown_layers(tokens, 5), max(-(-components // 2), 1)
    planes = np.pad(record.projected.astype(float), [(0, 0), (0, 0), (0, 2 * columns - components)])
    top = TOP + 0.2
    bottom = top + max(len(rows), 1) * (_SIDE + _GAP) - _GAP
    note = f"{len(rows)} of {tokens} tokens; ± is a square's half-width. {_headline(record)}"
    sheet = Sheet(bottom + 0.1 + legend_height(3, 3), f"Paths along {record.axis}, step {record.step:,}", note)
    colours = _point_scale(record, 0)
    shades = RAMP(colours(np.arange(points)))
    for column in range(columns):
        left = _LEFT + column * (_SIDE + _GAP)
        shares = record.explained[2 * column : 2 * column + 2]
        name = f"PC{2 * column + 1}" + (f"–{2 * column + 2}" if len(shares) > 1 else "")
        sheet.text(left + _SIDE / 2, top - 0.1, f"{name} ({np.nansum(shares):.0%})", ha="center")
        for row, token in enumerate(rows):
            x, y = planes[token, :, 2 * column : 2 * column + 2].T
            sizes = np.abs([x, y])
            reach = 1.25 * float(sizes[np.isfinite(sizes)].max(initial=0)) or 1.0
            upper = top + row * (_SIDE + _GAP)
            scale = Scale(-reach, reach)
            panel = Panel(sheet, (left, upper, left + _SIDE, upper + _SIDE), scale, scale, grid=False)
            panel.strokes(np.stack([x[:-1], x[1:]], 1), np.stack([y[:-1], y[1:]], 1), shades[1:], 1.3)
            panel.dots([0], [0], **_CENTRE)
            panel.dots(x[:1], y[:1], **_FIRST)
            panel.dots(x[-1:], y[-1:], **_LAST)
            sheet.text(left + 0.04, upper + _SIDE - 0.08, f"±{number(reach, 2)}", size=6.5, color=GREY)
            if not column:
                sheet.text(left - 0.08, upper + _SIDE / 2, token_label(record.text[token]), size=9.5, ha="right")
    right = _LEFT + columns * (_SIDE + _GAP) - _GAP
    sheet.colour_bar(right, top, min(bottom, top + 2 * _SIDE + _GAP), colours, RAMP)
    sheet.legend([Key("first state", _FIRST), Key("last state", _LAST), Key("centre of mass (origin)", _CENTRE)], 3)
    return sheet


def path_distance(record: Paths) -> Sheet:
    """How far each point of a token's path is from its last."""
    tokens, points = record.distance.shape
    rows = shown_layers(tokens, 28)
    distance = record.distance[rows]
    bottom = TOP + max(0.135 * len(rows), 1.8)
    note = f"{len(rows)} of {tokens} tokens; grey is zero or not finite. {_headline(record)}"
    sheet = Sheet(bottom + 0.5, f"Distance to the last state along {record.axis}, step {record.step:,}", note)
    y = Scale(max(len(rows), 1) - 0.5, -0.5, list(enumerate(token_label(record.text[token]) for token in rows)))
    panel = Panel(sheet, (1.1, TOP, 5.4, bottom), _point_scale(record, 0.5), y, grid=False)
    colours = logarithmic([distance], "distance", margin=0, most=6)
    panel.heatmap(np.arange(points + 1) - 0.5, np.arange(len(rows) + 1) - 0.5, distance, colours)
    return sheet


def _point_scale(record: Paths, margin: float) -> Scale:
    """Points are evenly spaced, whatever their steps."""
    count = len(record.points)
    places = [round(at) for at, _ in whole(-0.5, count - 0.5, most=6 if record.axis == "training" else 12).ticks]
    ticks = [(at, f"{record.points[at]:,}") for at in places if at < count]
    return Scale(-margin, max(count - 1 + margin, 0.5), ticks, _POINT.get(record.axis, record.axis))


def _headline(record: Paths) -> str:
    return f"Last move {number(record.last_move, 2)}, mean cosine {number(record.mean_cosine, 2)}."
