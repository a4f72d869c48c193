"""Draws a figure with matplotlib, as a file. A PNG needs no pyplot and no global setting, so any thread may draw it."""

import io
import re
import string
import textwrap
import unicodedata
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from lightning_hstats.figures.fonts import fonts_for
from lightning_hstats.figures.parts import Axis, Figure, Guide, Heatmap, Line, Panel
from lightning_hstats.figures.style import GREY, number, visible
from lightning_hstats.figures.ticks import named_places, tick_values

COLUMN, PAGE = 3.4, 6.4  # inches
_NARROW = 5.0  # inches, below which a figure gets smaller type
_USUAL_POINTS, _NARROW_POINTS = 8.5, 7.0
_LETTER_WIDTH = 0.6 / 72  # inches, of an average letter at a size of one point
_GAP = 0.05  # inches, between the title, the subtitle, the panels and the legend
_AXIS_INCHES = 0.45  # that ticks and a label take beside a panel
_NARROW_COLUMNS = 6  # of cells with text
_ONE_LINE = 99  # letters
# The spaces at which no line may break: around an operator, and between a word and its number.
_UNBROKEN = re.compile(r" (?=[±=+×→] )|(?<= [±=+×→]) |(?<=[a-z]) (?=[-−]?\d)|(?<=p99) ")
_GLUE = "\N{NO-BREAK SPACE}"  # `visible` has spelled out any that the text had
_INK = "#1a1a1a"
_DASHES = {"solid": "-", "dash": "--", "dot": ":", "dashdot": "-.", "none": ""}
_MARKERS = {"none": "", "dot": "o", "ring": "o", "square": "s", "diamond": "D", "cross": "P"}
_MARKER_POINTS = {"none": 0, "dot": 3, "ring": 5, "square": 6, "diamond": 5, "cross": 5}


def render(figure: Figure, kind: str = "png", *, width: float = PAGE, dpi: int = 160) -> bytes:
    """Draw a figure on white, ``width`` inches wide, and return its "png", "svg" or "pdf" file."""
    import matplotlib  # slow to load, and may never be needed

    file = io.BytesIO()
    # An SVG's text is drawn by whatever shows it, so it may hold characters that no font here has.
    drawing = _Drawing(figure, width, dpi, any_character=kind == "svg")
    with np.errstate(all="ignore"):
        if kind == "png":
            drawing.draw().canvas.print_png(file)
        else:
            text_stays_text: Any = {"svg.fonttype": "none", "pdf.fonttype": 42 if drawing.fonts.all_truetype else 3}
            with matplotlib.rc_context(text_stays_text), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
                drawing.draw().savefig(file, format=kind, dpi=dpi)
    return file.getvalue()


def matplotlib_figure(figure: Figure, width: float = PAGE, dpi: int = 160) -> Any:
    """Make a `matplotlib.figure.Figure`, with the title above the panels and the legend below."""
    return _Drawing(figure, width, dpi, any_character=False).draw()


class _Drawing:
    """One figure at one width."""

    def __init__(self, figure: Figure, width: float, dpi: int, *, any_character: bool) -> None:
        if width <= _NARROW:
            figure = replace(figure, panels=[_with_fewer_columns(panel) for panel in figure.panels])
        self.figure, self.width, self.dpi = figure, width, dpi
        self.fonts = fonts_for(string.printable + "".join(_texts(figure)))
        self._drawable = None if any_character else self.fonts.drawable
        self._points = _USUAL_POINTS if width > _NARROW else _NARROW_POINTS
        self._panel_inches = 0.37 * width  # the height of an ordinary panel
        if figure.columns == 1 and width <= _NARROW:
            self._panel_inches += 0.55
        self._legend: dict[str, Any] = {}  # handles by name

    def draw(self) -> Any:
        from matplotlib import figure as figures
        from matplotlib.backends.backend_agg import FigureCanvasAgg

        figure = self.figure
        page: Any = figures.Figure((self.width, self.width), self.dpi, facecolor="white", layout="constrained")
        FigureCanvasAgg(page)
        rows = len(figure.heights)
        grid = page.subplots(rows, figure.columns, squeeze=False, sharex=figure.shares_x, height_ratios=figure.heights)
        for axes, panel in zip(grid.flat, figure.panels, strict=False):
            self._marks(axes, panel)
        for axes, panel in zip(grid.flat, figure.panels, strict=False):  # a shared axis has its range only now
            self._axes(axes, panel)
        self._lay_out(page)
        return page

    def _marks(self, axes: Any, panel: Panel) -> None:
        for mark, colour in panel.coloured():
            if isinstance(mark, Line):
                self._line(axes, mark, colour)
            elif isinstance(mark, Heatmap):
                self._heatmap(axes, mark)
            else:
                self._guide(axes, mark)

    def _line(self, axes: Any, line: Line, colour: str) -> None:
        scale = self._points / _USUAL_POINTS
        size, is_ring = line.size * scale, line.marker == "ring"
        (handle,) = axes.plot(
            line.x,
            line.y,
            color=colour,
            linestyle=_DASHES[line.dash],
            linewidth=1.4 * size,
            marker=_MARKERS[line.shown_marker],
            markersize=_MARKER_POINTS[line.shown_marker] * size,
            markerfacecolor="none" if is_ring else colour,
            markeredgewidth=1.0 if is_ring else 0.0,
        )
        self._legend.setdefault(line.name, handle)
        if line.error is not None:
            axes.vlines(line.x, line.y - line.error, line.y + line.error, color=colour, alpha=0.45, linewidth=scale)
        if line.shades:
            axes.scatter(line.x, line.y, (6 * size) ** 2, line.shades, linewidths=0, zorder=2.1)

    def _heatmap(self, axes: Any, cells: Heatmap) -> None:
        from matplotlib import colors, patches

        for kind, colour in zip(cells.kinds, cells.colours, strict=False):
            self._legend[kind] = patches.Patch(color=colour)
        if not cells.z.size:
            return
        shades: Any = "viridis"
        if cells.kinds:
            shades = colors.ListedColormap(list(cells.colours))
        elif len(cells.colours) > 1:
            shades = colors.LinearSegmentedColormap.from_list("", cells.colours)
        norm = colors.LogNorm(*cells.limits()) if cells.bar.log else colors.Normalize(*cells.limits())
        x = cells.columns
        first, last = np.diff(x)[[0, -1]] if len(x) > 1 else (1, 1)
        x_edges = [x[0] - first / 2, *(x[1:] + x[:-1]) / 2, x[-1] + last / 2]
        y_edges = np.arange(len(cells.z) + 1) - 0.5
        mesh = axes.pcolormesh(x_edges, y_edges, np.ma.masked_invalid(cells.z), cmap=shades, norm=norm, rasterized=True)
        if cells.printed:
            self._print_cells(axes, cells, mesh)
        if not cells.kinds:
            bar = axes.figure.colorbar(mesh, ax=axes, pad=0.02, aspect=25)
            bar.outline.set_visible(False)
            self._axis(bar.ax, "y", Axis(cells.bar.label, log=cells.bar.log), self._points, inches=2)

    def _print_cells(self, axes: Any, cells: Heatmap, mesh: Any) -> None:
        """Write each cell's text, as large as fits the cell."""
        cell_inches = (self.width - 3 * _AXIS_INCHES) / len(cells.columns)
        for row, texts in enumerate(cells.text):
            for at, text, (_, green, _, alpha) in zip(cells.columns, texts, mesh.to_rgba(cells.z[row]), strict=False):
                shown = self._wrapped(text, _ONE_LINE)
                points = min(self._points - 1, cell_inches / (_LETTER_WIDTH * (_letters(shown) + 0.5)))
                ink = _INK if green > 0.55 or not alpha else "white"
                axes.text(at, row, shown, size=points, color=ink, ha="center", va="center", in_layout=False)

    def _guide(self, axes: Any, guide: Guide) -> None:
        line, band = (axes.axvline, axes.axvspan) if guide.axis == "x" else (axes.axhline, axes.axhspan)
        if guide.to is None:
            self._legend[guide.label] = line(guide.at, color=guide.colour, ls="--", lw=self._points / 9)
        else:
            self._legend[guide.label] = band(guide.at, guide.to, color=guide.colour, alpha=0.2, lw=0)

    def _axes(self, axes: Any, panel: Panel) -> None:
        axes.set_facecolor("white")
        axes.set_axisbelow(True)
        axes.spines[:].set(color=GREY, linewidth=0.6)
        if not any(isinstance(mark, Heatmap) for mark in panel.marks):
            axes.grid(color="#e6e6e6", linewidth=0.6)
        least = panel.least_x()
        if least is not None and axes.get_xlim()[0] < least:
            axes.set_xlim(left=least)
        points = self._points if self.figure.columns == 1 else self._points - 1
        x, y = panel.axes
        self._axis(axes, "x", x, points, inches=self._panel_width())
        self._axis(axes, "y", y, points, inches=panel.height * self._panel_inches)
        if self.figure.shares_x:
            axes.label_outer()

    def _panel_width(self) -> float:
        """Estimate it, since it is known only once the labels are laid out."""
        if self.figure.columns > 1:
            return self.width / self.figure.columns - _AXIS_INCHES / 2
        return self.width - 2 * _AXIS_INCHES

    def _axis(self, axes: Any, which: str, axis: Axis, points: float, inches: float) -> None:
        from matplotlib import ticker

        ruler = axes.xaxis if which == "x" else axes.yaxis
        if axis.log and ruler.get_scale() != "log" and ruler.get_minpos() < np.inf:
            axes.set(**{f"{which}scale": "log"})
        if axis.range:
            axes.set(**{f"{which}lim": axis.range})
        elif axis.from_zero:
            axes.set(**{f"{which}lim": (0, max(ruler.get_view_interval()))})
        letters = max(int(inches / (_LETTER_WIDTH * points)), 10)
        ruler.set_label_text(self._wrapped(axis.label, letters), size=points, color=_INK)
        ruler.set_tick_params(labelsize=points - 0.5, labelcolor=_INK, color=GREY, length=2.5, width=0.6, pad=2)
        ruler.set_minor_locator(ticker.NullLocator())
        if axis.names:
            self._named_ticks(ruler, which, axis, points - 1.5, inches)
            return
        low, high = sorted(ruler.get_view_interval())
        most = int(np.clip(inches * (1.8 if which == "x" else 3.5), 3, 8))
        values = tick_values(low, high, most, log=ruler.get_scale() == "log", whole=axis.whole)
        labels = [number(value, 5) for value in values]
        if which == "x" and sum(len(label) + 1 for label in labels) > letters:  # long numbers in a narrow panel
            labels[1::2] = [""] * (len(labels) // 2)
        ruler.set_major_locator(ticker.FixedLocator(values))
        ruler.set_major_formatter(ticker.FixedFormatter(labels))

    def _named_ticks(self, ruler: Any, which: str, axis: Axis, points: float, inches: float) -> None:
        lines_of_type = int(inches * 72 / (0.95 * points))
        names = [self._wrapped(name, _ONE_LINE) for name in axis.names]
        upright = which == "x" and self._stands_upright(axis)
        places = named_places(names, lines_of_type)
        ruler.set_ticks(places, [names[at] for at in places], size=points, rotation=90 if upright else 0)

    def _stands_upright(self, x: Axis) -> bool:
        """Tell whether the names of an x axis must be turned, since they do not fit side by side."""
        longest = max((_letters(self._wrapped(name, _ONE_LINE)) for name in x.names), default=0)
        return (longest + 0.5) * len(x.names) * _LETTER_WIDTH * (self._points - 1.5) > self._panel_width()

    def _lay_out(self, page: Any) -> None:
        """Add the title, the subtitle and the legend, and give the page the height that all parts need."""
        from matplotlib.text import Text

        figure, points = self.figure, self._points
        letters = int(self.width / (_LETTER_WIDTH * points))  # that fit on a line
        handles = {self._wrapped(name, letters - 6): handle for name, handle in self._legend.items() if name}
        columns = max(1, letters // (max(map(_letters, handles), default=0) + 7))
        style = {"fontsize": points - 0.5, "frameon": False, "columnspacing": 1.0, "labelcolor": _INK}
        legend = page.legend(handles.values(), handles, loc="lower left", ncols=columns, **style)
        title = page.text(0.015, 1, self._wrapped(figure.title, int(0.8 * letters)), size=points + 2, color=_INK)
        below = "\n".join(self._wrapped(part, letters + 4) for part in (figure.subtitle, figure.note) if part)
        subtitle = page.text(0.015, 1, below, size=points - 0.5, color="#555555")
        for text in page.findobj(Text):  # whatever the user's style says
            text.set(usetex=False, family=self.fonts.families)
        for text in (title, subtitle):  # lines are broken by their count of letters, and some letters are wide
            text.set(va="top")
            while text.get_window_extent().width > 0.97 * self.width * self.dpi and text.get_size() > 1:
                text.set(size=0.9 * text.get_size())

        title_inches, subtitle_inches, legend_inches = (
            part.get_window_extent().height / self.dpi + _GAP for part in (title, subtitle, legend)
        )
        turned = [
            name for panel in figure.panels if self._stands_upright(panel.axes[0]) for name in panel.axes[0].names
        ]
        name_inches = max(map(_letters, turned), default=0) * _LETTER_WIDTH * points
        panel_inches = sum(figure.heights) * self._panel_inches + _AXIS_INCHES + name_inches
        height = title_inches + subtitle_inches + panel_inches + legend_inches
        page.set_size_inches(self.width, height)
        title.set_y(1 - _GAP / height)
        subtitle.set_y(1 - (title_inches + _GAP) / height)
        page.get_layout_engine().set(rect=(0, legend_inches / height, 1, (panel_inches - _GAP) / height))

    def _wrapped(self, text: str, letters: int) -> str:
        """Break a text into lines, with what cannot be drawn spelled out, and no formula in it."""
        shown = visible(text, self._drawable)
        per_line = max(1, letters * len(shown) // max(_letters(shown), 1))
        lines = textwrap.wrap(_UNBROKEN.sub(_GLUE, shown), per_line, max_lines=6, placeholder="…")
        return "\n".join(lines).replace(_GLUE, " ").replace("$", r"\$")


def _with_fewer_columns(panel: Panel) -> Panel:
    """Keep of a table of printed cells only as many columns as can be read, with the first and the last."""
    x = panel.axes[0]
    is_table = all(isinstance(mark, Heatmap) and mark.x is None for mark in panel.marks)
    if not is_table or len(x.names) <= _NARROW_COLUMNS or not any(getattr(mark, "printed", 0) for mark in panel.marks):
        return panel
    kept = np.linspace(0, len(x.names) - 1, _NARROW_COLUMNS).round().astype(int).tolist()
    marks = [
        replace(cells, z=cells.z[:, kept], text=[[row[at] for at in kept] for row in cells.text])
        for cells in panel.marks
        if isinstance(cells, Heatmap)
    ]
    return replace(panel, marks=marks, x=replace(x, names=[x.names[at] for at in kept], range=None))


def _letters(text: str) -> int:
    """Return the width of a text in letters. A Chinese character is as wide as two."""
    return sum(2 if unicodedata.east_asian_width(char) == "W" else 1 for char in text)


def _texts(figure: Figure) -> Iterator[str]:
    """Give all text that a file of the figure shows."""
    yield from (figure.title, figure.subtitle, figure.note, "…")
    for panel in figure.panels:
        for axis in panel.axes:
            yield from (axis.label, *axis.names)
        for mark in panel.marks:
            if isinstance(mark, Heatmap):
                yield from (mark.bar.label, *mark.kinds)
                if mark.printed:
                    yield from (text for row in mark.text for text in row)
            else:
                yield mark.name if isinstance(mark, Line) else mark.label
