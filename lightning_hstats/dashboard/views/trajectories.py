"""The paths along which probe tokens' states move."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from lightning_hstats.dashboard import plots
from lightning_hstats.dashboard.cards import Card, Choices, Content, having, over_training
from lightning_hstats.dashboard.runs import Shown, record_at
from lightning_hstats.records.alerts import plain
from lightning_hstats.records.trajectories import Paths

TITLE = "Trajectories"
GUIDE = (
    "Each row follows one token's state from violet (first) to orange (last), in three planes of principal "
    "components. A path that closes in on its star has converged; a loop or a straight run has not."
)
MISSING = "No trajectories were logged. Add Trajectories() to the monitors: it is not among the defaults."

_ROWS = 4
_POINT = {"recurrence": "call", "depth": "block", "training": "step"}


def cards(runs: Sequence[Shown], choices: Choices) -> Iterator[Card]:
    axes = sorted({entry.series for run in runs for entry in run.of(Paths)})
    if not axes:
        return
    found = having(runs, Paths, choices.pick("axis", "Along", {name: plain(name) for name in axes}))
    step = choices.step(found.values())
    records: dict[Shown, Paths] = {run: record_at(entries, step) for run, entries in found.items()}
    words = max((record.text for record in records.values()), key=len)
    groups = {str(i): plain(f"{i}: " + " | ".join(words[i : i + _ROWS]))[:60] for i in range(0, len(words), _ROWS)}
    first = int(choices.pick("tokens", "Tokens", groups or {"0": ""}))
    for run, record in records.items():
        yield Card(plain(f"Paths along {record.axis}"), partial(_paths, record, first), run, moves=True, wide=True)
        yield Card("Distance to the last state", partial(_distances, record), run, moves=True, wide=True)
    yield over_training("Last move", found, "share of the norm", last_move="last move")
    yield over_training("Mean cosine between tokens (1 is collapse)", found, "cosine", mean_cosine="mean cosine")


def _paths(record: Paths, first: int) -> Content:
    tokens = range(first, min(first + _ROWS, len(record.text)))
    if not tokens:
        return {"note": "This run's probe has no such tokens."}
    # A path with few points has fewer than six components; the others are zero.
    missing = 6 - record.projected.shape[2]
    projected, explained = (
        np.pad(record.projected, [(0, 0), (0, 0), (0, missing)]),
        np.pad(record.explained, (0, missing)),
    )
    point = _POINT.get(record.axis, "point")
    colours = [plots.ramp(index, len(record.points)) for index in range(len(record.points))]
    traces: list[dict[str, Any]] = []
    axes = {}
    for row, token in enumerate(tokens):
        word = plots.token(record.text[token], 16)
        for column in range(3):
            panel = str(3 * row + column + 1) if row or column else ""
            x, y = projected[token, :, 2 * column], projected[token, :, 2 * column + 1]
            on = {"xaxis": f"x{panel}", "yaxis": f"y{panel}", "showlegend": not panel}
            path = {
                "mode": "lines+markers",
                "line": {"color": plots.GREY, "width": 1},
                "marker": {"color": colours, "size": 6},
                "customdata": record.points,
                "hovertemplate": f"“{word}”, {point} %{{customdata:,}}<br>%{{x:.3~g}}, %{{y:.3~g}}<extra></extra>",
            }
            traces.append(plots.line(x, y, f"path, by {point}", None) | on | path)
            marks = {"last state": (x[-1:], y[-1:], "star", plots.ALERT), "centre of mass": ([0], [0], "cross", None)}
            for name, (at_x, at_y, symbol, colour) in marks.items():
                mark = {"mode": "markers", "marker": {"symbol": symbol, "size": 11}, "hoverinfo": "skip"}
                traces.append(plots.line(at_x, at_y, name, colour) | on | mark | {"hovertemplate": ""})
            share = explained[2 * column : 2 * column + 2].sum()
            title = f"PC{2 * column + 1}–{2 * column + 2} ({share:.0%} of the variance)" if token == tokens[-1] else ""
            across, down = [column / 3 + 0.03 * bool(column), (column + 1) / 3 - 0.02], 1 - row / len(tokens)
            axes[f"xaxis{panel}"] = plots.axis(title, domain=across, anchor=f"y{panel}", nticks=5)
            domain = [down - 0.84 / len(tokens), down]
            axes[f"yaxis{panel}"] = plots.axis(
                "" if column else f"“{word}”", domain=domain, anchor=f"x{panel}", nticks=4
            )
    note = f"Step {record.step:,}. Last move {plots.number(record.last_move)}."
    return {"figure": plots.figure(traces, {}, {}, height=110 + 165 * len(tokens), **axes), "note": note}


def _distances(record: Paths) -> Content:
    words, point = [plots.token(word) for word in record.text], _POINT.get(record.axis, "point")
    hover = f"“%{{text}}”, {point} %{{x:,}}<br>distance %{{z:.3~g}}"
    text = [[word] * len(record.points) for word in words]
    trace = plots.heatmap(record.points, range(len(words)), record.distance, "distance", hover, text=text, zmin=0)
    stride = -(-len(words) // 48) or 1
    labels: dict[str, Any] = {"tickvals": list(range(0, len(words), stride)), "ticktext": words[::stride]}
    x = plots.axis(point, showgrid=False) | ({"tickvals": record.points} if len(record.points) <= 16 else {})
    y = plots.axis("", autorange="reversed", showgrid=False, **labels)
    return {"figure": plots.figure([trace], x, y, height=max(260, 90 + 15 * len(words[::stride])))}
