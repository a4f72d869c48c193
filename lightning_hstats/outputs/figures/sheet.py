"""A figure with fixed margins, drawn from matplotlib's plain artists.

Drawing holds the GIL, so training waits for it. `Axes`, with its ticks and legends, takes most of a usual figure's
time, and follows the user's rcParams. Lengths are in inches from the top left corner.
"""

import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import LineCollection, QuadMesh
from matplotlib.colors import Colormap, ListedColormap
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.text import Text
from matplotlib.transforms import Affine2D, Bbox
from numpy.typing import ArrayLike
from PIL import Image

from lightning_hstats.outputs.figures.lettering import FONT, TOKEN_SIZE, drawable, shortened, width
from lightning_hstats.outputs.figures.scale import Scale
from lightning_hstats.records.base import Array

WIDTH = 6.4
TOP = 0.6  # room for the title and the line under it
KEY_ROW = 0.2
# Okabe and Ito's colours, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, RED = "#0072B2", "#E69F00", "#009E73", "#D55E00"
INK, GREY, FAINT = "#1A1A1A", "#666666", "#E6E6E6"
HEAT = matplotlib.colormaps["viridis"]
RAMP = ListedColormap(HEAT(np.linspace(0.88, 0, 256)))  # for lines: light to dark, without the yellow that fades

_DPI = 160
_LINE: dict[str, Any] = {
    "linewidth": 1.5,
    "solid_capstyle": "butt",
    "linestyle": "-",
    "marker": "",
    "markersize": 4,
    "markeredgewidth": 0,
}


class Key(NamedTuple):
    """An entry of a legend."""

    label: str
    style: dict[str, Any]
    exponent: str = ""


class Sheet:
    """One figure. All its text is plain: no mathtext, and what the font lacks is spelled out."""

    def __init__(self, height: float, title: str, note: str = "") -> None:
        self.height = height
        self.figure = Figure((WIDTH, height), _DPI, facecolor="white", frameon=True, linewidth=0)
        self.figure.set_layout_engine("none")
        self._canvas = FigureCanvasAgg(self.figure)
        self.inches = Affine2D().scale(_DPI, -_DPI).translate(0, height * _DPI)
        self.text(0.12, 0.18, shortened(title, WIDTH - 0.2, 11), size=11)
        self.text(0.12, 0.39, shortened(note, WIDTH - 0.2, 8), size=8, color=GREY)

    def text(self, x: float, y: float, text: str, *, size: float = 8.5, color: Any = INK, **style: Any) -> None:
        artist = Text(
            x,
            y,
            drawable(text),
            color=color,
            fontproperties=FontProperties(fname=FONT, size=size),
            usetex=False,
            parse_math=False,
            transform=self.inches,
            **{"va": "center_baseline", "rotation_mode": "anchor", "zorder": 5, **style},
        )
        self.figure.add_artist(artist)

    def line(self, x: ArrayLike, y: ArrayLike, **style: Any) -> None:
        self.figure.add_artist(Line2D(x, y, transform=self.inches, **(_LINE | style)))

    def strokes(self, segments: Any, colors: Any, points: float, zorder: float = 2) -> None:
        """Many short lines in one artist: ``segments`` is ``[lines, points, 2]``."""
        self.figure.add_artist(
            LineCollection(segments, colors=colors, linewidths=points, transform=self.inches, zorder=zorder)
        )

    def legend(self, keys: Sequence[Key], columns: int) -> None:
        """At the foot of the sheet, filled column by column. It needs `legend_height` there."""
        rows = -(-len(keys) // columns)
        for index, key in enumerate(keys):
            x = 0.2 + index // rows * (WIDTH - 0.3) / columns
            y = self.height - 0.18 - KEY_ROW * (rows - 1 - index % rows)
            self.line([x, x + 0.14, x + 0.28], [y] * 3, markevery=[1], **key.style)
            self.text(x + 0.35, y, key.label, size=8)
            if key.exponent:
                self.text(x + 0.36 + width(key.label, 8), y - 0.05, key.exponent, size=6.5)

    def colour_bar(self, beside: float, top: float, bottom: float, scale: Scale, colours: Colormap) -> None:
        """It needs an inch to the right of ``beside``."""
        bar = Panel(self, (beside + 0.1, top, beside + 0.22, bottom), Scale(0, 1), Scale(0, 1), grid=False)
        bar.cells([0, 1], np.linspace(0, 1, 129), colours(np.linspace(0, 1, 128)))
        for at, text in scale.ticks:
            self.text(bar.right + 0.05, bottom - float(scale(at)) * (bottom - top), text)
        self.text(beside + 0.84, (top + bottom) / 2, scale.label, size=9.5, ha="center", rotation=90)

    def png(self) -> bytes:
        self._canvas.draw()
        pixels = Image.frombuffer("RGBA", self._canvas.get_width_height(), self._canvas.buffer_rgba())
        file = io.BytesIO()
        pixels.convert("RGB").save(file, "png", compress_level=3, dpi=(_DPI, _DPI))
        return file.getvalue()


class Panel:
    """A rectangle of a sheet with two scales. ``box`` is left, top, right, bottom."""

    def __init__(
        self,
        sheet: Sheet,
        box: tuple[float, float, float, float],
        x: Scale,
        y: Scale,
        *,
        grid: bool = True,
        upright: bool = True,
    ) -> None:
        self.sheet, self.x, self.y = sheet, x, y
        self.left, self.top, self.right, self.bottom = left, top, right, bottom = box
        self._clip = Bbox([[left, bottom], [right, top]]).transformed(sheet.inches)
        xs, ys = self._x([at for at, _ in x.ticks]), self._y([at for at, _ in y.ticks])
        if grid:
            across = [[(at, top), (at, bottom)] for at in xs] + [[(left, at), (right, at)] for at in ys]
            sheet.strokes(across, FAINT, 0.6, zorder=0.5)
        marks = [[(at, bottom), (at, bottom + 0.04)] for at in xs] + [[(left - 0.04, at), (left, at)] for at in ys]
        frame = [(left, top), (right, top), (right, bottom), (left, bottom), (left, top)]
        sheet.strokes([frame, *marks], GREY, 0.6, zorder=3)
        for at, (_, text) in zip(xs, x.ticks, strict=True):
            if upright:
                sheet.text(at, bottom + 0.13, text, ha="center")
            else:
                sheet.text(at, bottom + 0.07, text, size=TOKEN_SIZE, ha="right", rotation=90)
        for at, (_, text) in zip(ys, y.ticks, strict=True):
            sheet.text(left - 0.07, at, text, size=8.5 if y.label else TOKEN_SIZE, ha="right")
        if x.label:
            sheet.text((left + right) / 2, bottom + 0.34, x.label, size=9.5, ha="center")
        if y.label:
            sheet.text(left - 0.52, (top + bottom) / 2, y.label, size=9.5, ha="center", rotation=90)

    def line(self, x: ArrayLike, y: ArrayLike, *, clip: bool = True, **style: Any) -> None:
        """A curve, markers or both. It has gaps where values have no place."""
        self.sheet.line(self._x(x), self._y(y), clip_box=self._clip if clip else None, **style)

    def dots(self, x: ArrayLike, y: ArrayLike, **style: Any) -> None:
        self.line(x, y, clip=False, **({"linestyle": "", "marker": "o"} | style))

    def upright(self, x: float, **style: Any) -> None:
        """A vertical line across the panel."""
        self.line([x, x], [self.y.low, self.y.high], **style)

    def strokes(self, x: Array, y: Array, colors: Any, points: float) -> None:
        """A line per row of ``x`` and ``y``, which are ``[lines, points]``."""
        self.sheet.strokes(np.stack([self._x(x), self._y(y)], -1), colors, points)

    def cells(self, x_edges: ArrayLike, y_edges: ArrayLike, colors: ArrayLike, zorder: float = 1) -> None:
        """A grid of RGBA ``colors``, ``[rows, columns, 4]``."""
        if np.size(colors):
            corners = np.stack(np.meshgrid(self._x(x_edges), self._y(y_edges)), -1)
            mesh = QuadMesh(corners, antialiased=False, transform=self.sheet.inches, zorder=zorder, linewidths=0)
            mesh.set_facecolor(np.reshape(colors, (-1, 4)))  # type: ignore[arg-type]
            self.sheet.figure.add_artist(mesh)

    def heatmap(self, x_edges: ArrayLike, y_edges: ArrayLike, values: Array, scale: Scale) -> None:
        """``values`` is ``[rows, columns]``; those with no place on the scale are grey."""
        self.cells(x_edges, y_edges, HEAT.with_extremes(bad=FAINT)(scale(values)))
        self.sheet.colour_bar(self.right, self.top, self.bottom, scale, HEAT)

    def say(self, text: str) -> None:
        """In the middle, where there is nothing to draw."""
        self.sheet.text((self.left + self.right) / 2, (self.top + self.bottom) / 2, text, color=GREY, ha="center")

    def _x(self, values: ArrayLike) -> Array:
        return self.left + self.x(values) * (self.right - self.left)

    def _y(self, values: ArrayLike) -> Array:
        return self.bottom - self.y(values) * (self.bottom - self.top)


def legend_height(keys: int, columns: int) -> float:
    return 0.1 + KEY_ROW * -(-keys // columns)
