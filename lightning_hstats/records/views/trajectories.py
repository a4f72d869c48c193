"""Figures of the paths of probe tokens."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product

import numpy as np

from lightning_hstats.figures import Axis, Figure, Heatmap, Line, Panel
from lightning_hstats.figures.style import GREY, RED, number, ramp, token_label
from lightning_hstats.records.trajectories import Paths
from lightning_hstats.records.views.cards import Card, Controls, RunRecords, View, over_training

_ROWS = 4
_POINT = {"recurrence": "call", "depth": "block", "training": "step"}
_LAST_MOVE = "The last move is the length of a path's last step over that of its last state; near 0, it has converged."


def cards(runs: Sequence[RunRecords], choices: Controls) -> Iterator[Card]:
    runs = choices.series("axis", "Along", runs)
    records = choices.snapshot(runs)
    words = max((record.text for record in records.values()), key=len, default=())
    groups = {str(i): f"{i}: {' | '.join(words[i : i + _ROWS]):.56}" for i in range(0, len(words), _ROWS)}
    first = int(choices.pick("tokens", "Tokens", groups))
    part = int(choices.pick("part", "Show", {"1": "the whole path", "2": "its last half", "4": "its last quarter"}))
    for run, record in records.items():
        card = partial(Card, run=run.key, moves=True, wide=True)
        yield card(f"Paths along {record.axis}", partial(_paths, record, first, part), tag="hstats_path/grid")
        yield card("Distance to the last state", partial(_distances, record), tag="hstats_path/distance")
    yield over_training("Last move", runs, "share of the norm", _LAST_MOVE, last_move="last move")
    yield over_training("Mean cosine between tokens (1 is collapse)", runs, "cosine", mean_cosine="mean cosine")


def _shown(record: Paths) -> str:
    return f"probe; {'' if record.block is None else f'block {record.block}; '}step {record.step:,}"


def _paths(record: Paths, first: int, part: int) -> Figure:
    count, missing = len(record.points), 6 - record.projected.shape[2]  # a short path has fewer components
    planes, explained = np.pad(record.projected, [(0, 0), (0, 0), (0, missing)]), np.pad(record.explained, (0, missing))
    span, point = slice(-max(count // part, 2), None), _POINT.get(record.axis, "point")
    shades, text = [ramp(i, count) for i in range(count)][span], [f"{point} {at:,}" for at in record.points[span]]
    tokens, panels = range(first, min(first + _ROWS, len(record.text))), []
    for token, pc in product(tokens, (0, 2, 4)):
        x, y = planes[token, span, pc : pc + 2].T
        lines = [
            Line(x, y, f"path, by {point}: violet to orange", GREY, marker="dot", size=0.7, shades=shades, text=text),
            Line(x[-1:], y[-1:], "last state", RED, dash="none", marker="ring", size=1.8),  # hollow, to hide nothing
            *([Line([0], [0], "centre of mass", GREY, dash="none", marker="cross")] if part == 1 else []),
        ]
        across = f"PC{pc + 1}–{pc + 2} ({explained[pc : pc + 2].sum():.0%})" if token == tokens[-1] else ""
        panels.append(Panel(lines, across, "" if pc else f"“{token_label(record.text[token])}”", 0.62))
    note = f"In brackets: the share of the variance. Last move {number(record.last_move)}. {_LAST_MOVE}"
    return Figure(panels, subtitle=_shown(record), note=note if panels else "The probe has no such tokens.", columns=3)


def _distances(record: Paths) -> Figure:
    words, count = [token_label(word) for word in record.text], len(record.points)
    cells = Heatmap(record.distance, Axis("distance", log=True), x=record.points, text=[[w] * count for w in words])
    y = Axis(range=(max(len(words), 1) - 0.5, -0.5), names=words)
    panel = Panel([cells], Axis(_POINT.get(record.axis, "point"), whole=True), y, np.clip(len(words) / 18, 0.8, 2.7))
    return Figure([panel], subtitle=_shown(record), note="An empty cell is at distance zero, or not finite.")


VIEW = View(
    "trajectories",
    "Trajectories",
    50,
    "Each row follows one token's state from violet (first) to orange (last), in three planes of principal "
    "components. A path that closes in on its ring has converged; show its last half or quarter to look closer.",
    "No trajectories were logged. Add Trajectories() to the monitors: it is not among the defaults.",
    cards=cards,
)
