"""Draws a figure for Plotly, as plain dicts: `plotly.graph_objects` checks one more slowly than a slider moves."""

import base64
import json
import math
import zlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from lightning_hstats.figures.parts import Axis, Figure, Guide, Heatmap, Line, Panel
from lightning_hstats.figures.style import number, visible
from lightning_hstats.figures.ticks import named_places, tick_values

Json = dict[str, Any]

_MARKUP = str.maketrans({char: f"&#{ord(char)};" for char in "&<>$%{}"})
_SYMBOLS = {"ring": "circle-open", "square": "square", "diamond": "diamond", "cross": "cross"}  # else a circle
_SYMBOL_PIXELS = {"dot": 6, "ring": 9, "square": 11, "diamond": 12, "cross": 10, "none": 0}
_PANEL_PIXELS = 240
_LABEL_PIXELS = 13  # the height of a tick's label
_LOW_PANEL = 0.6  # below this height, a y axis gets a label of two lines
_MOST_X_NAMES = 48
_FEW_WHOLE_NUMBERS = 10  # over a range of fewer, Plotly would put ticks between them
_MOST_OUTLINED_CELLS = 64  # along either side
_LEGEND_LETTERS, _MOST_LEGEND_ROWS = 75, 24
_LEGEND = {
    "orientation": "h",
    "x": 0,
    "yref": "container",
    "y": 0,
    "yanchor": "bottom",
    "tracegroupgap": 0,
    "maxheight": 0.7,
}


def plotly_json(figure: Figure) -> Json:
    """Give a figure's ``data`` and ``layout``, without its title and notes."""
    traces: list[Json] = []
    layout: Json = {"shapes": [], "legend": _LEGEND, "margin": {"l": 60, "r": 20, "t": 24, "b": 48}}
    gap = 0.07 if figure.shares_x else 0.16  # between rows, in panel heights
    total = sum(figure.heights) + gap * (len(figure.heights) - 1)
    for index, panel in enumerate(figure.panels):
        row, column = divmod(index, figure.columns)
        y_id = f"y{index + 1}" if index else "y"
        x_id = "x" if figure.shares_x else y_id.replace("y", "x")
        top = 1 - (sum(figure.heights[:row]) + gap * row) / total
        y_domain = [max(top - panel.height / total, 0), top]
        layout[f"xaxis{x_id[1:]}"] = _x_axis(panel) | {"anchor": y_id, "domain": _x_domain(column, figure.columns)}
        layout[f"yaxis{y_id[1:]}"] = _y_axis(panel) | {"anchor": x_id, "domain": y_domain}
        bands = [mark for mark in panel.marks if isinstance(mark, Guide) and mark.to is not None and mark.label]
        for mark, colour in panel.coloured():
            if isinstance(mark, Guide):
                place = _band_label(mark, bands.index(mark), panel) if mark in bands else {}
                layout["shapes"].append(_shape(mark, x_id, y_id, place))
            elif isinstance(mark, Line):
                traces.append(_line(mark, colour, panel) | {"xaxis": x_id, "yaxis": y_id})
            else:
                traces += [trace | {"xaxis": x_id, "yaxis": y_id} for trace in _heatmap(mark, panel, y_domain)]
    names = _fill_legend(traces)
    per_row = max(1, _LEGEND_LETTERS // (max(map(len, names), default=0) + 8))
    legend_pixels = 20 * min(math.ceil(len(names) / per_row), _MOST_LEGEND_ROWS)
    name_pixels = 5 * max((len(name) for panel in figure.panels for name in panel.axes[0].names), default=0)
    layout["height"] = round(70 + _PANEL_PIXELS * total + legend_pixels + name_pixels)
    layout["meta"] = {"panel_pixels": _PANEL_PIXELS * total, "name_pixels": name_pixels}  # for the report's exports
    layout["showlegend"] = bool(names)
    return {"data": traces, "layout": layout}


def _x_domain(column: int, columns: int) -> list[float]:
    if columns == 1:
        return [0, 1]
    room_for_ticks = 0.16 if column else 0
    return [(column + room_for_ticks) / columns, (column + 0.97) / columns]


def _fill_legend(traces: list[Json]) -> list[str]:
    """Give the first trace of each name an entry in the legend, and return those names."""
    names: list[str] = []
    counts: Counter[str] = Counter()
    for trace in traces:
        # Plotly keeps what the user hid by `uid`. Without one it goes by place, and hands it on to another curve.
        group = trace["legendgroup"]
        counts[group] += 1
        trace["uid"] = f"t{group}n{counts[group]}"
        trace["showlegend"] = bool(trace["name"]) and trace["name"] not in names
        if trace["showlegend"]:
            names.append(trace["name"])
    return names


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


def _x_axis(panel: Panel) -> Json:
    axis, extent = panel.axes[0], panel.x_extent()
    made = _axis(axis, panel, _MOST_X_NAMES)
    if panel.least_x() is not None:
        made["autorangeoptions"] = {"clipmin": panel.least_x()}
    if axis.whole and not axis.log and not axis.names and extent and extent[1] - extent[0] < _FEW_WHOLE_NUMBERS:
        made |= {"tick0": 0, "dtick": 1}
    return made


def _y_axis(panel: Panel) -> Json:
    axis = panel.axes[1]
    made = _axis(axis, panel, int(panel.height * _PANEL_PIXELS / _LABEL_PIXELS))
    if panel.height < _LOW_PANEL:
        made |= {"nticks": 3 if axis.log else 5, "title": {"text": escaped(axis.label).replace(" ", "<br>", 1)}}
    return made


def _axis(axis: Axis, panel: Panel, most_names: int) -> Json:
    made: Json = {
        "title": {"text": escaped(axis.label)},
        "type": "log" if axis.log else "linear",
        "showgrid": not any(isinstance(mark, Heatmap) for mark in panel.marks),
        "exponentformat": "e",
        "hoverformat": ",~f" if axis.whole or axis.names else ".4~g",
        "uirevision": f"{axis.label} {axis.log}",  # a zoom lasts for as long as the axis means the same
    }
    if axis.log:
        made |= {"tickformat": ",~g", "nticks": 5}
    elif axis.whole:
        made["tickformat"] = ",~f"
        if axis.range:
            made |= {"tick0": 0, "dtick": math.ceil(abs(axis.range[1] - axis.range[0]) / 12)}
    if axis.range:
        made["range"] = [math.log10(end) if axis.log else end for end in axis.range]
    elif axis.from_zero:
        made["rangemode"] = "tozero"
    if axis.names:
        names, places = [escaped(name) for name in axis.names], named_places(axis.names, most_names)
        made |= {"tickmode": "array", "tickvals": places, "ticktext": [names[at] for at in places]}
        # Hovers and CSV files name every place by this, also one without a tick.
        made["labelalias"] = {f"{place:,}": name for place, name in enumerate(names)}
    return made


def _hover(panel: Panel, before: list[str], after: list[str]) -> str:
    """Make a hover of some lines around the place, which reads as the axes name it."""
    place = []
    for which, axis in zip("xy", panel.axes, strict=True):
        if axis.label or axis.names:
            place.append(f"{escaped(axis.label)} %{{{which}}}".strip())
    return "<br>".join(line for line in (*before, *place, *after) if line) + "<extra></extra>"


def _line(line: Line, colour: str, panel: Panel) -> Json:
    marker, modes = line.shown_marker, []
    if line.dash != "none":
        modes.append("lines")
    if marker != "none":
        modes.append("markers")
    edge = {"width": 2} if marker == "ring" else {"width": 1 if marker == "diamond" else 0, "color": "white"}
    trace: Json = {
        "type": "scatter",
        "x": line.x,
        "y": line.y,
        "name": escaped(line.name),
        "mode": "+".join(modes) or "none",
        "line": {"color": colour, "width": 2 * line.size, "dash": line.dash.replace("none", "solid")},
        "marker": {
            "symbol": _SYMBOLS.get(marker, "circle"),
            "size": _SYMBOL_PIXELS[marker] * (1.2 if line.shades else line.size),
            "color": list(line.shades) or colour,
            "line": edge,
        },
        "text": [escaped(text) for text in line.text],
        "hovertemplate": _hover(panel, [escaped(line.name)], ["%{text}"] if line.text else []),
        "legendgroup": legend_group(line),
        "meta": {"run": line.run, "opens_alerts": bool(line.links)},
        "cliponaxis": not line.links and panel.least_x() is None,
    }
    if line.error is not None:
        trace["error_y"] = {"array": line.error, "width": 0, "thickness": 1.5, "color": colour + "70"}
    if line.links:
        trace["customdata"] = list(line.links)
    return trace


def _heatmap(cells: Heatmap, panel: Panel, domain: list[float]) -> Iterator[Json]:
    """Give the cells' trace, and for each of their kinds one that is only an entry of the legend."""
    low, high = cells.limits()
    bottom, top = domain
    bar: Json = {
        "title": {"text": escaped(cells.bar.label), "side": "right"},
        "thickness": 12,
        "outlinewidth": 0,
        "y": top,
        "yanchor": "top",
        "ypad": 0,
        "len": min(1, 0.85 * (top - bottom) + 0.05),
    }
    trace: Json = {
        "type": "heatmap",
        "x": cells.columns,
        "y": np.arange(len(cells.z), dtype=float),
        "z": np.where(np.isfinite(cells.z), cells.z, np.nan).astype(np.float32),
        "zmin": low,
        "zmax": high,
        "colorscale": _colour_scale(cells),
        "colorbar": bar,
        "showscale": not cells.kinds,
        "name": "",
        "legendgroup": "cells",
        "meta": {"kinds": [escaped(kind) for kind in cells.kinds]},
        "text": [[escaped(text) for text in row] for row in cells.text],
        "hoverongaps": False,
    }
    value = f"{escaped(cells.bar.label)} %{{z:.4~g}}"
    if cells.bar.log:  # Plotly has no logarithmic colours
        value = f"{escaped(cells.bar.label)} %{{customdata:.4~g}}"
        logarithms = np.log10(np.where(trace["z"] > 0, trace["z"], np.nan))
        trace |= {"customdata": trace["z"], "z": logarithms, "zmin": math.log10(low), "zmax": math.log10(high)}
        ticks = tick_values(low, high, 6, log=True)
        bar |= {"tickvals": [math.log10(tick) for tick in ticks], "ticktext": [number(tick, 5) for tick in ticks]}
    if cells.kinds:
        value = escaped(cells.kinds[0]) if len(cells.kinds) == 1 else ""
        trace["xgap"] = trace["ygap"] = 1 if max(cells.z.shape) <= _MOST_OUTLINED_CELLS else 0
    if cells.printed:
        trace |= {"texttemplate": "%{text}", "textfont": {"size": 11}}
    yield trace | {"hovertemplate": _hover(panel, [], ["%{text}" if cells.text else "", value])}
    for kind, colour in zip(cells.kinds, cells.colours, strict=False):
        yield _line(Line([np.nan], [np.nan], kind, dash="none", marker="square"), colour, panel)


def _colour_scale(cells: Heatmap) -> Any:
    colours = cells.colours
    if cells.kinds:  # each colour holds from one end of its share to the other
        return [[(index + end) / len(colours), colour] for index, colour in enumerate(colours) for end in (0, 1)]
    if len(colours) > 1:
        return [[index / (len(colours) - 1), colour] for index, colour in enumerate(colours)]
    return "Viridis"


def _band_label(band: Guide, index: int, panel: Panel) -> Json:
    """Place a label that may be wider than its band, so that it runs into the panel, and below the ones before it."""
    extent = panel.x_extent()
    side = "right" if extent and band.at + (band.to or 0) > sum(extent) else "left"
    return {"textposition": f"top {side}", "xanchor": side, "padding": 3 + _LABEL_PIXELS * index}


def _shape(guide: Guide, x_id: str, y_id: str, band_label: Json) -> Json:
    first, last = float(guide.at), float(guide.at if guide.to is None else guide.to)
    shape: Json = {"name": guide.run}
    label: Json = {"text": escaped(guide.label)}
    if guide.axis == "x":
        shape |= {"xref": x_id, "x0": first, "x1": last, "yref": f"{y_id} domain", "y0": 0, "y1": 1}
    else:
        shape |= {"yref": y_id, "y0": first, "y1": last, "xref": f"{x_id} domain", "x0": 0, "x1": 1}
    if guide.to is not None:
        band = {"type": "rect", "fillcolor": guide.colour, "opacity": 0.2, "line": {"width": 0}, "layer": "below"}
        return shape | band | {"label": label | band_label}
    label |= {"font": {"color": guide.colour}, "textangle": 0, "yanchor": "bottom"}
    label |= {"textposition": "end"} if guide.axis == "x" else {"textposition": "start", "xanchor": "left"}
    return shape | {"type": "line", "line": {"color": guide.colour, "dash": "dash", "width": 1.5}, "label": label}


def _typed(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    dtype = "f4" if value.dtype == np.float32 else "f8"
    data = base64.b64encode(np.ascontiguousarray(value, dtype=f"<{dtype}").tobytes()).decode()
    return {"dtype": dtype, "bdata": data, "shape": ",".join(map(str, value.shape))} if value.size else []
