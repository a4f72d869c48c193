"""Figures of the paths of probe tokens."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from lightning_hstats.figures import Axis, Figure, Heatmap, Line, Panel
from lightning_hstats.figures.style import GREY, RED, number, ramp, token_label
from lightning_hstats.records.trajectories import Paths
from lightning_hstats.records.views.cards import Card, Controls, RunRecords, View
from lightning_hstats.records.views.common import (
    block_axis,
    caption,
    height_for,
    not_finite_cells,
    over_training,
    token_note,
)

_ROWS = 4  # tokens in one figure
_PANEL_HEIGHT = 0.62
_POINT = {"recurrence": "call", "depth": "block", "training": "step"}
_PARTS = {"1": "the whole path", "2": "its last half", "4": "its last quarter"}
_LAST_MOVE = "The last move is a path's last step divided by the norm of its last state. Near 0, it has converged."


def cards(runs: Sequence[RunRecords], controls: Controls) -> Iterator[Card]:
    runs = controls.series("axis", "Along", runs)
    records = controls.snapshot(runs)
    words = max((record.text for record in records.values()), key=len, default=())
    groups = {
        str(i): f"{i}: {' | '.join(map(token_label, words[i : i + _ROWS])):.56}" for i in range(0, len(words), _ROWS)
    }
    first = int(controls.pick("tokens", "Tokens", groups))
    part = int(controls.pick("part", "Show", _PARTS))
    for run, record in records.items():
        card = partial(Card, run=run.key, moves=True, wide=True)
        yield card(f"Paths along {record.axis}", partial(_paths, run, record, first, part), tag="hstats_path/grid")
        yield card("Distance to the last state", partial(_distances, run, record), tag="hstats_path/distance")
    yield from over_training("Last move", runs, "share of the norm", {"last_move": "last move"}, _LAST_MOVE)
    title = "Mean cosine between tokens (1 is collapse)"
    yield from over_training(title, runs, "cosine", {"mean_cosine": "mean cosine"})


def _subtitle(run: RunRecords, record: Paths) -> str:
    return caption("probe", "" if record.block is None else f"block {record.block}", run.moment(record.step))


def _point_names(run: RunRecords, record: Paths) -> list[str]:
    """Name each point of a path as the other views name that block, call or step."""
    if record.axis == "depth":
        return run.row_names(len(record.points), record.layers)
    if record.axis == "recurrence":
        return [str(call + 1) for call in record.points]
    return [f"{step:,}" for step in record.points]


def _paths(run: RunRecords, record: Paths, first: int, part: int) -> Figure:
    tokens = range(first, min(first + _ROWS, len(record.text)))
    components = record.projected.shape[2]
    if not tokens:
        return Figure([], note="The probe has no such tokens.")
    if not np.isfinite(record.projected[tokens]).any():
        reason = "do not vary" if np.isfinite(record.distance[tokens]).all() else "are not finite"
        return Figure([], subtitle=_subtitle(run, record), note=f"There are no paths, since the states {reason}.")

    # A short path has fewer components. Along one that is missing from a plane, no state varies.
    projected = np.pad(record.projected, [(0, 0), (0, 0), (0, components % 2)])
    planes = range(0, components, 2)
    count, point = len(record.points), _POINT.get(record.axis, "point")
    shown = slice(-max(count // part, 2), None)
    shades, names = [ramp(index, count) for index in range(count)][shown], _point_names(run, record)[shown]
    panels = []
    for token in tokens:
        word = f"“{token_label(record.text[token])}”"
        for plane in planes:
            x, y = projected[token, shown, plane : plane + 2].T
            y = np.where(np.isnan(x), np.nan, y)
            pair = f"PC{plane + 1}–{plane + 2}"
            about = f"token {token} {word}, {pair}"
            text = [f"{about}, {point} {name}" for name in names]
            legend = f"path, by {point}: violet to orange"
            lines = [
                Line(x, y, legend, GREY, marker="dot", size=0.7, shades=shades, text=text),
                Line(x[-1:], y[-1:], "last state", RED, dash="none", marker="ring", size=1.8, text=text[-1:]),
            ]
            if part == 1 and np.isfinite(x).any():
                lines.append(Line([0], [0], "centre of mass", GREY, dash="none", marker="cross", text=[about]))
            x_label = f"{pair} ({record.explained[plane : plane + 2].sum():.0%})" if token == tokens[-1] else ""
            panels.append(Panel(lines, x_label, word if plane == 0 else "", _PANEL_HEIGHT))
    subtitle = _subtitle(run, record)
    if not np.isfinite(record.projected[tokens, shown]).all():
        subtitle = caption(subtitle, "states that are not finite are left out")
    note = f"In brackets: the share of the variance. Last move {number(record.last_move)}. {_LAST_MOVE}"
    note += f" {token_note(record.text[token] for token in tokens)}"
    return Figure(panels, subtitle=subtitle, note=note, columns=len(planes))


def _distances(run: RunRecords, record: Paths) -> Figure:
    if record.axis == "depth":
        x, places = block_axis(_point_names(run, record)), record.points
    else:
        x = Axis(_POINT.get(record.axis, "point"), whole=True)
        places = record.points + 1 if record.axis == "recurrence" else record.points
    words = [token_label(word) for word in record.text]
    y = Axis("token", range=(max(len(words), 1) - 0.5, -0.5), names=words)
    cells = Heatmap(record.distance, Axis("distance", log=True), x=places)
    panel = Panel([cells, *not_finite_cells(~np.isfinite(record.distance), places)], x, y, height_for(len(words)))
    return Figure(
        [panel], subtitle=_subtitle(run, record), note=f"An empty cell is at distance zero. {token_note(record.text)}"
    )


VIEW = View(
    "trajectories",
    "Trajectories",
    50,
    "Each row follows one token's state from violet (first) to orange (last), in three planes of principal "
    "components. A path that closes in on its ring has converged. The tab can zoom in on its last half or quarter.",
    "No trajectories were logged. Add Trajectories() to the monitors: it is not among the defaults.",
    cards=cards,
)
