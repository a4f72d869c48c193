"""What a figure is made of. All text is plain text, and colours are ``#rrggbb``."""

from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from lightning_hstats.errors import SetupError
from lightning_hstats.figures.style import GREY, distinct_colour

Numbers = Annotated[Any, NDArray[Any]]  # given as a list, an array or a tensor; kept as an array
DASHES = ("solid", "dash", "dot", "dashdot", "none")
MARKERS = ("auto", "none", "dot", "ring", "square", "diamond", "cross")
_MOST_DOTS = 20  # on a curve with markers of "auto"


@dataclass(frozen=True)
class Axis:
    """An axis, or a heatmap's colour bar.

    Args:
        label: The quantity and its unit.
        log: Use a logarithmic scale.
        range: The values at both ends. By default all data fit.
        from_zero: Include zero in the range.
        whole: Put ticks on whole numbers only.
        names: Labels for the places 0, 1, 2, ..., such as tokens. Ticks, hovers and CSV files all show these.
    """

    label: str = ""
    _: KW_ONLY
    log: bool = False
    range: tuple[float, float] | None = None
    whole: bool = False
    names: Sequence[str] = ()
    from_zero: bool = False


@dataclass(frozen=True, eq=False)
class Line:
    """A curve, a set of markers, or both. NaN leaves a gap.

    Args:
        x, y: ``[points]``
        name: Its entry in the legend. Lines with one name share one entry, and "" gives none.
        colour: By default, one that the panel's other lines do not have.
        dash: "solid", "dash", "dot", "dashdot", or "none" for markers alone.
        marker: "dot", "ring", "square", "diamond", "cross", "none", or "auto" for dots on short curves.
        size: Scales the line's width and its markers.
        error: ``[points]``, half the height of an error bar.
        shades: A colour for each point's marker.
        text: What each point says under the mouse.
        key: Identifies the curve while its name changes. Curves with one key are hidden together.
        links: For each point, the alert that a click opens.
        run: The key of its run, in a figure of several.
    """

    x: Numbers
    y: Numbers
    name: str = ""
    colour: str | None = None
    _: KW_ONLY
    dash: str = "solid"
    marker: str = "auto"
    size: float = 1.0
    error: Numbers | None = None
    shades: Sequence[str] = ()
    text: Sequence[str] = ()
    key: str = ""
    links: Sequence[str] = ()
    run: str = ""

    def __post_init__(self) -> None:
        _as_arrays(self, "x", "y", "error")
        if self.x.ndim != 1 or self.x.shape != self.y.shape:
            raise SetupError(f"A Line needs as many `x` as `y`, but their shapes are {self.x.shape}, {self.y.shape}.")
        if self.dash not in DASHES or self.marker not in MARKERS:
            raise SetupError(f"A Line's `dash` is one of {DASHES}, and its `marker` one of {MARKERS}.")

    @property
    def shown_marker(self) -> str:
        if self.marker != "auto":
            return self.marker
        return "dot" if len(self.x) <= _MOST_DOTS or self.dash == "none" else "none"


@dataclass(frozen=True, eq=False)
class Heatmap:
    """A grid of coloured cells. NaN leaves a cell empty.

    Args:
        z: ``[rows, columns]``, with row 0 at the bottom.
        bar: The colour bar's label, scale and range.
        x: The middle of each column; by default 0, 1, 2, ...
        colours: The colours from low to high; by default viridis.
        kinds: Makes ``z`` an index into these names and ``colours``, with a legend in place of the bar.
        text: ``[rows][columns]``, what each cell says under the mouse.
        printed: Also write that text in the cells.
    """

    z: Numbers
    bar: Axis = Axis()
    _: KW_ONLY
    x: Numbers | None = None
    colours: Sequence[str] = ()
    kinds: Sequence[str] = ()
    text: Sequence[Sequence[str]] = ()
    printed: bool = False

    def __post_init__(self) -> None:
        _as_arrays(self, "z", "x")
        if self.z.ndim != 2 or (self.x is not None and self.x.shape != self.z.shape[1:]):
            raise SetupError(f"A Heatmap needs `z` as [rows, columns] and an `x` per column, but z is {self.z.shape}.")
        if isinstance(self.bar, str):
            object.__setattr__(self, "bar", Axis(self.bar))

    @property
    def columns(self) -> NDArray[Any]:
        return np.arange(self.z.shape[1], dtype=float) if self.x is None else np.asarray(self.x)

    def limits(self) -> tuple[float, float]:
        """Find the values at both ends of the colours. Outliers are left beyond them, or they would take them all."""
        if self.bar.range:
            return self.bar.range
        if self.kinds:
            return -0.5, len(self.kinds) - 0.5
        shown = self.z[np.isfinite(self.z)]
        if self.bar.log:
            shown = shown[shown > 0]
        if not shown.size:
            return 1, 10
        low, high = np.percentile(shown, [0.5, 99.5]).tolist()
        if high - low > 1e-6 * abs(high):
            return low, high
        margin = abs(high) / 10 or 1  # around the one value
        return low - abs(low) / 10, high + margin


@dataclass(frozen=True)
class Guide:
    """A dashed line across a panel at ``at`` on the "x" or "y" ``axis``, or a band from there ``to`` another value."""

    at: float
    label: str = ""
    _: KW_ONLY
    to: float | None = None
    axis: str = "x"
    colour: str = GREY
    run: str = ""  # in a figure of several runs, the keys of its own, with spaces between


@dataclass(frozen=True, eq=False)
class Panel:
    """Marks on one pair of axes. An axis may be given as its label. ``height`` is 1 for an ordinary chart."""

    marks: Sequence[Line | Heatmap | Guide]
    x: Axis | str = ""
    y: Axis | str = ""
    height: float = 1.0

    @property
    def axes(self) -> list[Axis]:
        return [Axis(axis) if isinstance(axis, str) else axis for axis in (self.x, self.y)]

    def x_extent(self) -> tuple[float, float] | None:
        """Return the least and the greatest x of the lines and heatmaps, if they have any."""
        parts = [
            mark.x if isinstance(mark, Line) else mark.columns for mark in self.marks if not isinstance(mark, Guide)
        ]
        values = np.concatenate([np.empty(0), *parts])
        values = values[np.isfinite(values)]
        return (float(values.min()), float(values.max())) if values.size else None

    def least_x(self) -> float | None:
        """Return the value below which the x axis must not reach. Margins would give a count of steps below zero."""
        axis, extent = self.axes[0], self.x_extent()
        counts = axis.whole and not axis.log and axis.range is None
        return -0.5 if counts and extent is not None and extent[0] >= 0 else None

    def coloured(self) -> Iterator[tuple[Line | Heatmap | Guide, str]]:
        """Give each mark with its colour."""
        for index, mark in enumerate(self.marks):
            yield mark, getattr(mark, "colour", None) or distinct_colour(index)


@dataclass(frozen=True, eq=False)
class Figure:
    """Panels in a grid, with one legend. In a single column, panels with equal x axes share that axis.

    Args:
        panels: Row by row.
        title: What the figure is.
        subtitle: Which data it shows, such as the split, step and block.
        note: How to read it. An exported figure leaves it to your caption.
        columns: Of the grid.

    >>> figure = Figure([Panel([Line([0, 1, 2], [3.1, 3.4, 9.0])], x="block", y="kurtosis")], "Kurtosis by block")
    >>> figure.panels[0].marks[0].y
    array([3.1, 3.4, 9. ])
    """

    panels: Sequence[Panel]
    title: str = ""
    _: KW_ONLY
    subtitle: str = ""
    note: str = ""
    columns: int = 1

    @property
    def heights(self) -> list[float]:
        """Of each row."""
        return [panel.height for panel in self.panels[:: self.columns]]

    @property
    def shares_x(self) -> bool:
        return self.columns == 1 and all(panel.x == self.panels[0].x for panel in self.panels)


def _as_arrays(mark: object, *names: str) -> None:
    for name in names:
        values = getattr(mark, name)
        if values is not None:
            # `tolist` reads a tensor of any device and type, and `array` copies, since drawing happens later.
            listed = values.tolist() if hasattr(values, "detach") else values
            object.__setattr__(mark, name, np.array(listed, dtype=float))
