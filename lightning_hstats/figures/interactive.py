"""Draws a figure for Plotly, as plain dicts: `plotly.graph_objects` checks one more slowly than a slider moves."""

import base64
import json
import math
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from lightning_hstats.figures.parts import Axis, Figure, Guide, Heatmap, Line
from lightning_hstats.figures.style import number, visible

Json = dict[str, Any]

_MARKUP = str.maketrans({char: f"&#{ord(char)};" for char in "&<>$%{}"})
_SYMBOLS = {"dot": ("circle", 6), "ring": ("circle-open", 9), "square": ("square", 11), "diamond": ("diamond", 12)}
_PANEL_PIXELS = 240


def plotly_json(figure: Figure) -> Json:
    """Give a figure's ``data`` and ``layout``, without its title and notes."""
    traces: list[Json] = []
    layout: Json = {"shapes": []}
    gap = 0.07 if figure.shares_x else 0.16  # between rows, in panel heights
    total = sum(figure.heights) + gap * (len(figure.heights) - 1)
    for index, panel in enumerate(figure.panels):
        (row, column), (x, y) = divmod(index, figure.columns), panel.axes
        own, top = str(index + 1) if index else "", 1 - (sum(figure.heights[:row]) + gap * row) / total
        across, down = "x" if figure.shares_x else f"x{own}", f"y{own}"
        left, right = column + 0.12 * (column > 0), column + 1 - 0.03 * (figure.columns > 1)
        domain = [max(top - panel.height / total, 0), top]
        grid = not any(isinstance(mark, Heatmap) for mark in panel.marks)
        layout[f"xaxis{across[1:]}"] = _axis(x, grid, down, [left / figure.columns, right / figure.columns])
        layout[f"yaxis{own}"] = _axis(y, grid, across, domain)
        if panel.height < 0.6:
            layout[f"yaxis{own}"] |= {
                "nticks": 3 if y.log else 5,
                "title": {"text": escaped(y.label).replace(" ", "<br>", 1)},
            }
        for mark, colour in panel.coloured():
            if isinstance(mark, Guide):
                layout["shapes"].append(_shape(mark, across, down))
            else:
                made = [_line(mark, colour, x, y)] if isinstance(mark, Line) else _heatmap(mark, x, y, domain)
                traces += [trace | {"xaxis": across, "yaxis": down} for trace in made]
    names, counts = list[str](), dict[str, int]()
    for trace in traces:
        # Plotly keeps what the user hid by `uid`. Without one it goes by place, and hands it on to another curve.
        group = trace["legendgroup"]
        counts[group] = counts.get(group, 0) + 1
        trace |= {"uid": f"t{group}n{counts[group]}", "showlegend": trace["name"] not in ("", *names)}
        names += [trace["name"]] * trace["showlegend"]
    rows = math.ceil(len(names) / max(1, 75 // (max(map(len, names), default=0) + 8)))
    labels = max((len(name) for panel in figure.panels for name in panel.axes[0].names), default=0)
    layout |= {
        "height": round(70 + _PANEL_PIXELS * total + 20 * min(rows, 24) + 5 * labels),
        "showlegend": bool(names),
        "legend": {
            "orientation": "h",
            "x": 0,
            "yref": "container",
            "y": 0,
            "yanchor": "bottom",
            "tracegroupgap": 0,
            "maxheight": 0.7,
        },
        "margin": {"l": 60, "r": 20, "t": 24, "b": 48},
    }
    return {"data": traces, "layout": layout}


def plotly_figure(figure: Figure) -> Any:
    """Make a `plotly.graph_objects.Figure`, for a notebook."""
    from plotly import graph_objects  # slow to load, and the tab does without it

    drawn = graph_objects.Figure(plotly_json(figure), skip_invalid=True)  # an older plotly lacks a few niceties
    title = f"{escaped(figure.title)}<br><sup>{escaped(figure.subtitle)}</sup>"
    drawn.update_layout(title_text=title, margin_t=80, height=drawn.layout.height + 56, template="plotly_white")
    return drawn.update_xaxes(automargin=True).update_yaxes(automargin=True)


def legend_group(line: Line) -> str:
    """Identify the curves that one entry of the legend hides."""
    return f"{zlib.crc32((line.key or line.name).encode(errors='replace')):x}"


def escaped(text: str) -> str:
    """Escape text so that Plotly sees no tag, template or formula in it.

    >>> escaped("<b>$1")
    '&#60;b&#62;&#36;1'
    """
    return visible(text).translate(_MARKUP)


def to_json(value: Any) -> str:
    """Write JSON in which arrays are Plotly's typed arrays, which are small and can hold NaN."""
    return json.dumps(value, default=_typed, allow_nan=False, separators=(",", ":"))


def _axis(axis: Axis, grid: bool, anchor: str, domain: list[float]) -> Json:
    made: Json = {"title": {"text": escaped(axis.label)}, "anchor": anchor, "domain": domain, "showgrid": grid}
    # A zoom lasts for as long as the axis means the same.
    made |= {"type": "log" if axis.log else "linear", "exponentformat": "e", "uirevision": f"{axis.label} {axis.log}"}
    if axis.log:
        made |= {"tickformat": ",~g", "nticks": 5}
    elif axis.whole:
        made["tickformat"] = ",~f"
        if axis.range:
            made |= {"tick0": 0, "dtick": math.ceil(abs(axis.range[1] - axis.range[0]) / 12)}
    if axis.range:
        made["range"] = [math.log10(end) if axis.log else end for end in axis.range]
    if axis.names:
        places = list(range(0, len(axis.names), -(-len(axis.names) // 48)))
        made |= {"tickmode": "array", "tickvals": places, "ticktext": [escaped(axis.names[at]) for at in places]}
    return made


def _line(line: Line, colour: str, x: Axis, y: Axis) -> Json:
    symbol, size = _SYMBOLS.get(line.shown_marker, ("cross", 10))
    modes = ["lines"] * (line.dash != "none") + ["markers"] * (line.shown_marker != "none")
    edge = {"width": 2} if line.marker == "ring" else {"width": int(line.marker == "diamond"), "color": "white"}
    hover = [escaped(line.name), _at(x, "x"), _at(y, "y"), "%{text}" if line.text else ""]
    trace: Json = {
        **{"type": "scatter", "x": line.x, "y": line.y, "name": escaped(line.name), "mode": "+".join(modes) or "none"},
        "line": {"color": colour, "width": 2 * line.size, "dash": line.dash.replace("none", "solid")},
        "marker": {
            "symbol": symbol,
            "size": size * (1.2 if line.shades else line.size),
            "color": list(line.shades) or colour,
            "line": edge,
        },
        "text": [escaped(text) for text in line.text],
        "hovertemplate": "<br>".join(filter(None, hover)) + "<extra></extra>",
        "legendgroup": legend_group(line),
    }
    if line.error is not None:
        trace["error_y"] = {"array": line.error, "width": 0, "thickness": 1.5, "color": colour + "70"}
    return trace | ({"customdata": list(line.links), "meta": "alerts", "cliponaxis": False} if line.links else {})


def _heatmap(cells: Heatmap, x: Axis, y: Axis, domain: list[float]) -> Iterator[Json]:
    z, (low, high), colours = cells.z, cells.limits(), cells.colours
    bar: Json = {"title": {"text": escaped(cells.bar.label), "side": "right"}, "thickness": 12, "outlinewidth": 0}
    bar |= {"y": domain[1], "yanchor": "top", "len": min(1, 0.85 * (domain[1] - domain[0]) + 0.05), "ypad": 0}
    trace: Json = {"type": "heatmap", "x": cells.columns, "y": np.arange(len(z), dtype=float), "hoverongaps": False}
    value = "" if cells.kinds else f"{escaped(cells.bar.label)} %{{{'customdata' if cells.bar.log else 'z'}:.4~g}}"
    if cells.bar.log:  # Plotly has no logarithmic colours
        trace["customdata"], z = z.astype(np.float32), np.log10(np.where(z > 0, z, np.nan))
        low, high = math.log10(low), math.log10(high)
        ticks = np.arange(math.ceil(low), high, (high - low) // 6 + 1) if high > low + 2 else np.linspace(low, high, 5)
        bar |= {"tickvals": ticks.tolist(), "ticktext": [number(10**tick) for tick in ticks]}
    scale = [[i / (len(colours) - 1), colour] for i, colour in enumerate(colours)] if len(colours) > 1 else "Viridis"
    if cells.kinds:
        scale = [[(i + end) / len(colours), colour] for i, colour in enumerate(colours) for end in (0, 1)]
        trace |= dict.fromkeys(("xgap", "ygap"), int(max(z.shape) <= 64))
    trace |= {"texttemplate": "%{text}", "textfont": {"size": 11}} if cells.printed else {}
    hover = ["%{text}" if cells.text else "", _at(x, "x"), _at(y, "y"), value]
    yield trace | {
        **{"z": z.astype(np.float32), "zmin": low, "zmax": high, "colorscale": scale, "colorbar": bar},
        **{"showscale": not cells.kinds, "name": "", "legendgroup": "cells", "meta": list(cells.kinds)},
        "text": [[escaped(text) for text in row] for row in cells.text],
        "hovertemplate": "<br>".join(filter(None, hover)) + "<extra></extra>",
    }
    for kind, colour in zip(cells.kinds, colours, strict=False):
        yield _line(Line([np.nan], [np.nan], kind, dash="none", marker="square"), colour, x, y)


def _at(axis: Axis, which: str) -> str:
    return f"{escaped(axis.label)} %{{{which}:{',~f' if axis.whole else '.4~g'}}}" if axis.label else ""


def _shape(guide: Guide, across: str, down: str) -> Json:
    along, other = ("x", "y") if guide.axis == "x" else ("y", "x")
    shape: Json = {"xref": across, "yref": down, f"{other}0": 0, f"{other}1": 1}
    shape |= {f"{along}0": float(guide.at), f"{along}1": float(guide.at if guide.to is None else guide.to)}
    shape[f"{other}ref"] += " domain"
    label = {"text": escaped(guide.label), "font": {"color": guide.colour}, "textangle": 0}
    if guide.to is not None:
        band = {"type": "rect", "fillcolor": guide.colour, "opacity": 0.2, "line": {"width": 0}, "layer": "below"}
        return shape | band | {"label": {"text": label["text"], "textposition": "top center"}}
    label |= {"textposition": "end"} if along == "x" else {"textposition": "start", "xanchor": "left"}
    line = {"color": guide.colour, "dash": "dash", "width": 1.5}
    return shape | {"type": "line", "line": line, "label": label | {"yanchor": "bottom"}}


def _typed(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    dtype = "f4" if value.dtype == np.float32 else "f8"
    data = base64.b64encode(np.ascontiguousarray(value, dtype=f"<{dtype}").tobytes()).decode()
    return {"dtype": dtype, "bdata": data, "shape": ",".join(map(str, value.shape))} if value.size else []
