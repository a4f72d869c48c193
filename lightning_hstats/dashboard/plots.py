"""Pieces of Plotly figures, as plain dicts: `plotly.graph_objects` takes longer to check one than a slider may wait.

A trace or shape without a colour takes the theme's ink. All other colours read on both light and dark.
"""

import base64
import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lightning_hstats.records.alerts import plain
from lightning_hstats.records.base import Array

Figure = dict[str, Any]

RUN_COLOURS = ("#2f7ed8", "#e8710a", "#12a37f", "#b55fd6", "#d94f70", "#a08c00", "#17a2b8", "#a1724e")
ALERT, GOOD, GREY = "#e5383b", "#2e9e4f", "#8a8f98"
_RAMP = np.array([[123, 82, 214], [47, 126, 216], [18, 163, 127], [196, 170, 20], [232, 103, 10]])
_MARKUP = str.maketrans({char: f"&#{ord(char)};" for char in "&<>$%{}"})


def text(value: str) -> str:
    """Text from outside, such that Plotly sees no tag, template or formula in it.

    >>> text("<b>$1")
    '&#60;b&#62;&#36;1'
    """
    return plain(value).translate(_MARKUP)


def token(value: str, most: int = 24) -> str:
    """A token as a label, which is never blank."""
    return text((value if value.strip(" ") else "␣" * len(value) or "∅")[:most] + "…" * (len(value) > most))


def number(value: float | None) -> str:
    """Three or four digits.

    >>> number(0.012345), number(12345.6), number(None)
    ('0.0123', '12,346', '–')
    """
    return "–" if value is None else f"{value:,.0f}" if 999 < abs(value) < 1e7 else f"{value:.3g}"


def ramp(index: int, count: int) -> str:
    """The colour of one of ``count`` ordered things, from violet to orange."""
    place = index / max(count - 1, 1) * (len(_RAMP) - 1)
    return "#" + "".join(f"{round(np.interp(place, range(len(_RAMP)), part)):02x}" for part in _RAMP.T)


def axis(title: str, *, log: bool = False, **more: Any) -> dict[str, Any]:
    scale = {"type": "log", "tickformat": ",~g", "nticks": 8} if log else {"type": "linear"}
    return {"title": {"text": title}, **scale, **more}


def block_axis(blocks: int, **more: Any) -> dict[str, Any]:
    ticks: dict[str, Any] = {
        "tick0": 0,
        "dtick": math.ceil(blocks / 12),
        "range": [-0.5, blocks - 0.5],
        "showgrid": False,
    }
    return axis("block", **(ticks | more))


def line(x: Any, y: Any, name: str, colour: str | None, *, dash: str = "solid", **more: Any) -> dict[str, Any]:
    """A curve. ``name`` is markup: pass outside text through `text`."""
    return {
        "type": "scatter",
        "x": np.asarray(x, dtype=float),
        "y": np.asarray(y, dtype=float),
        "name": name,
        "mode": "lines" if len(x) > 20 else "lines+markers",
        "line": {"dash": dash, "width": 2} | ({"color": colour} if colour else {}),
        "marker": {"size": 5},
        "hovertemplate": f"{name}<br>%{{x:,.6~r}}: %{{y:.4~g}}<extra></extra>",
    } | more


def heatmap(x: Any, y: Any, z: Array, unit: str, hover: str, **more: Any) -> dict[str, Any]:
    """``z`` is ``[y, x]``."""
    return {
        "type": "heatmap",
        "x": np.asarray(x, dtype=float),
        "y": np.asarray(y, dtype=float),
        "z": z.astype(np.float32),
        "colorscale": "Viridis",
        "colorbar": {"title": {"text": unit, "side": "right"}, "thickness": 12, "outlinewidth": 0}
        | more.pop("bar", {}),
        "hovertemplate": hover + "<extra></extra>",
        "hoverongaps": False,
    } | more


def upright(x: float, label: str = "", colour: str = GREY, dash: str = "dot") -> dict[str, Any]:
    """A line over the whole height of a figure."""
    return {
        "type": "line",
        **{"x0": x, "x1": x, "yref": "paper", "y0": 0, "y1": 1},
        "line": {"color": colour, "dash": dash, "width": 1.5},
        "label": {"text": label, "textposition": "end", "yanchor": "bottom", "textangle": 0, "font": {"color": colour}},
    }


def figure(traces: Sequence[dict[str, Any]], x: dict[str, Any], y: dict[str, Any], **layout: Any) -> Figure:
    """A figure with its legend below, and taller by as much as that needs."""
    names = [trace["name"] for trace in traces if trace["type"] == "scatter" and trace.get("showlegend", True)]
    rows = math.ceil(len(names) / max(1, 70 // (max(map(len, names), default=0) + 8)))
    return {
        "data": list(traces),
        "layout": {
            "xaxis": x,
            "yaxis": y,
            "height": 310 + 20 * min(rows, 12),
            "showlegend": bool(names),
            "legend": {"orientation": "h", "x": 0, "yref": "container", "y": 0, "yanchor": "bottom"},
            "margin": {"l": 60, "r": 20, "t": 28, "b": 48},
        }
        | layout,
    }


def to_json(value: Any) -> str:
    """Arrays go as Plotly's typed arrays, which are small and can hold NaN."""
    return json.dumps(value, default=_typed, allow_nan=False, separators=(",", ":"))


def _typed(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    dtype = "f4" if value.dtype == np.float32 else "f8"
    data = base64.b64encode(np.ascontiguousarray(value, dtype=f"<{dtype}").tobytes()).decode()
    return {"dtype": dtype, "bdata": data, "shape": ",".join(map(str, value.shape))} if value.size else []
