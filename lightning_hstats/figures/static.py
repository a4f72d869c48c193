"""Draws a figure with matplotlib, as a file. A PNG needs no pyplot and no global setting, so any thread may draw it."""

import io
import textwrap
from functools import cache
from typing import Any

import numpy as np

from lightning_hstats.figures.parts import Axis, Figure, Guide, Heatmap, Line
from lightning_hstats.figures.style import GREY, number, visible

COLUMN, PAGE = 3.4, 6.4  # inches
_INK, _FONT = "#1a1a1a", ["DejaVu Sans", "sans-serif"]
_DASHES = {"solid": "-", "dash": "--", "dot": ":", "dashdot": "-.", "none": ""}
_MARKERS = {"none": ("", 0), "dot": ("o", 3), "ring": ("o", 5), "square": ("s", 6), "diamond": ("D", 5)}


def render(figure: Figure, kind: str = "png", *, width: float = PAGE, dpi: int = 160) -> bytes:
    """Draw a figure on white, ``width`` inches wide, and return its "png", "svg" or "pdf" file."""
    import matplotlib  # slow to load, and may never be needed

    file = io.BytesIO()
    with np.errstate(all="ignore"):
        drawn = matplotlib_figure(figure, width, dpi)
        if kind == "png":
            drawn.canvas.print_png(file)
        else:
            with matplotlib.rc_context({"svg.fonttype": "none", "pdf.fonttype": 42}):  # text stays text
                drawn.savefig(file, format=kind, dpi=dpi)
    return file.getvalue()


def matplotlib_figure(figure: Figure, width: float = PAGE, dpi: int = 160) -> Any:
    """Make a `matplotlib.figure.Figure`, with the title above the panels and the legend below."""
    from matplotlib import backends, figure as figures, text  # isort: skip
    import matplotlib.backends.backend_agg  # noqa: F401

    size = 8.5 if width > 5 else 7.0  # points
    drawn: Any = figures.Figure((width, width), dpi, facecolor="white", layout="constrained")
    backends.backend_agg.FigureCanvasAgg(drawn)
    heights, keys = figure.heights, dict[str, Any]()
    grid = drawn.subplots(len(heights), figure.columns, squeeze=False, sharex=figure.shares_x, height_ratios=heights)
    for axes, panel in zip(grid.flat, figure.panels, strict=False):
        for mark, colour in panel.coloured():
            if isinstance(mark, Line):
                keys.setdefault(mark.name, _line(axes, mark, colour, size / 8.5))
            else:
                keys |= _heatmap(axes, mark, size) if isinstance(mark, Heatmap) else _guide(axes, mark, size)
        axes.set_facecolor("white")
        axes.set_axisbelow(True)
        axes.spines[:].set(color=GREY, linewidth=0.6)
        if not any(isinstance(mark, Heatmap) for mark in panel.marks):
            axes.grid(color="#e6e6e6", linewidth=0.6)
        room = width / figure.columns, panel.height * _panel_inches(figure, width)
        for which, axis, inches in zip("xy", panel.axes, room, strict=True):
            _axis(axes, which, axis, size - (figure.columns > 1), inches)
        if figure.shares_x:
            axes.label_outer()
    letters = int(width * 122 / size)  # that fit on a line
    keys = {_wrapped(name, letters - 6): handle for name, handle in keys.items() if name}
    columns = max(1, letters // (max(map(len, keys), default=0) + 7))
    options = {"fontsize": size - 0.5, "frameon": False, "columnspacing": 1.0, "labelcolor": _INK}
    legend = drawn.legend(keys.values(), keys, loc="lower left", ncols=columns, **options)
    below = "\n".join(_wrapped(part, letters + 4) for part in (figure.subtitle, figure.note) if part)
    title = drawn.text(0.015, 1, _wrapped(figure.title, int(0.8 * letters)), size=size + 2, va="top", color=_INK)
    subtitle = drawn.text(0.015, 1, below, size=size - 0.5, va="top", color="#555555")
    for each in drawn.findobj(text.Text):  # whatever the user's style says
        each.set(usetex=False, family=_FONT)
    for each in (title, subtitle):  # lines are broken by their count of letters, and some letters are wide
        each.set_size(each.get_size() * min(1, 0.94 * width * dpi / (each.get_window_extent().width or 1)))
    first, second, foot = (part.get_window_extent().height / dpi + 0.05 for part in (title, subtitle, legend))
    labels = max((len(name) for panel in figure.panels for name in panel.axes[0].names), default=0) * size / 130
    height = first + second + foot + labels + 0.45 + sum(heights) * _panel_inches(figure, width)
    drawn.set_size_inches(width, height)
    title.set_y(1 - 0.05 / height)
    subtitle.set_y(1 - (first + 0.05) / height)
    drawn.get_layout_engine().set(rect=(0, foot / height, 1, 1 - (first + second + foot + 0.03) / height))
    return drawn


def _panel_inches(figure: Figure, width: float) -> float:
    return 0.37 * width + (0.55 if figure.columns == 1 and width < 5 else 0)


def _line(axes: Any, line: Line, colour: str, scale: float) -> Any:
    (symbol, points), size = _MARKERS.get(line.shown_marker, ("P", 5)), line.size * scale
    style = {"color": colour, "linestyle": _DASHES[line.dash], "linewidth": 1.4 * size, "markersize": points * size}
    ring = line.marker == "ring"
    style |= {"marker": symbol, "markerfacecolor": "none" if ring else colour, "markeredgewidth": 1.0 * ring}
    (handle,) = axes.plot(line.x, line.y, **style)
    if line.error is not None:
        axes.vlines(line.x, line.y - line.error, line.y + line.error, color=colour, alpha=0.45, linewidth=scale)
    if line.shades:
        axes.scatter(line.x, line.y, (6 * size) ** 2, line.shades, linewidths=0, zorder=2.1)
    return handle


def _heatmap(axes: Any, cells: Heatmap, size: float) -> dict[str, Any]:
    from matplotlib import colors, patches

    if cells.z.size:
        ramp = colors.LinearSegmentedColormap.from_list("", cells.colours) if len(cells.colours) > 1 else "viridis"
        shades = colors.ListedColormap(list(cells.colours)) if cells.kinds else ramp
        norm = (colors.LogNorm if cells.bar.log else colors.Normalize)(*cells.limits())
        x = cells.columns
        first, last = np.diff(x)[[0, -1]] if len(x) > 1 else (1, 1)
        edges = [x[0] - first / 2, *(x[1:] + x[:-1]) / 2, x[-1] + last / 2], np.arange(len(cells.z) + 1) - 0.5
        mesh = axes.pcolormesh(*edges, np.ma.masked_invalid(cells.z), cmap=shades, norm=norm, rasterized=True)
        for row, texts in enumerate(cells.text if cells.printed else ()):
            points = min(size - 1, 8 * axes.figure.get_figwidth() / len(x))  # for about ten letters
            for at, text, colour in zip(x, texts, mesh.to_rgba(cells.z[row]), strict=False):
                ink = _INK if colour[1] > 0.55 or not colour[3] else "white"
                axes.text(
                    at, row, _wrapped(text, 99), size=points, color=ink, ha="center", va="center", in_layout=False
                )
        if not cells.kinds:
            bar = axes.figure.colorbar(mesh, ax=axes, pad=0.02, aspect=25)
            bar.outline.set_visible(False)
            _axis(bar.ax, "y", Axis(cells.bar.label, log=cells.bar.log), size, 2)
    return {kind: patches.Patch(color=colour) for kind, colour in zip(cells.kinds, cells.colours, strict=False)}


def _guide(axes: Any, guide: Guide, size: float) -> dict[str, Any]:
    way = "v" if guide.axis == "x" else "h"
    if guide.to is None:
        return {guide.label: getattr(axes, f"ax{way}line")(guide.at, color=guide.colour, ls="--", lw=size / 9)}
    return {guide.label: getattr(axes, f"ax{way}span")(guide.at, guide.to, color=guide.colour, alpha=0.2, lw=0)}


def _axis(axes: Any, which: str, axis: Axis, size: float, inches: float) -> None:
    from matplotlib import ticker

    ruler = getattr(axes, f"{which}axis")
    if axis.log and ruler.get_scale() != "log" and ruler.get_minpos() < np.inf:
        axes.set(**{f"{which}scale": "log"})
    if axis.range:
        axes.set(**{f"{which}lim": axis.range})
    ruler.set_label_text(_wrapped(axis.label, max(int(inches * 135 / size), 10)), size=size, color=_INK)
    ruler.set_tick_params(labelsize=size - 0.5, labelcolor=_INK, color=GREY, length=2.5, width=0.6, pad=2)
    ruler.set_minor_locator(ticker.NullLocator())
    low, high = sorted(ruler.get_view_interval())
    most = int(np.clip(inches * (1.5 if which == "x" else 3), 3, 8))
    if ruler.get_scale() == "log" and high > 5 * low:
        ruler.set_major_locator(
            ticker.LogLocator(subs=(1, 2, 5) if high < low * 2.2**most else (1,), numticks=most + 1)
        )
    else:
        ruler.set_major_locator(ticker.MaxNLocator(most, steps=[1, 2, 5, 10], integer=axis.whole, min_n_ticks=1))
    ruler.set_major_formatter(lambda value, _: number(0 if abs(value) < 1e-9 * (high - low) > low else value, 5))
    if axis.names:
        places = range(0, len(axis.names), -(-len(axis.names) // max(int(inches * 12), 1)))
        names = [_wrapped(axis.names[at], 99) for at in places]
        ruler.set_ticks(places, names, size=size - 1.5, rotation=90 * (which == "x" and max(map(len, names)) > 3))


def _wrapped(text: str, letters: int) -> str:
    return "\n".join(textwrap.wrap(visible(text, _glyphs()), letters, max_lines=6)).replace("$", r"\$")


@cache
def _glyphs() -> frozenset[int]:
    from matplotlib import font_manager

    return frozenset(font_manager.get_font(font_manager.findfont(_FONT[0])).get_charmap())
