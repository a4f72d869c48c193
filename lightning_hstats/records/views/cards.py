"""What a view's `cards` function is given and returns. The tab, the report, images and notebooks all call it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import reduce
from typing import Any

import numpy as np

from lightning_hstats.errors import SetupError
from lightning_hstats.figures import Axis, Figure, Line, Panel
from lightning_hstats.figures.style import BLUE, GREY
from lightning_hstats.records.layers import row_names

STEP = Axis("step", whole=True)
MOST_SNAPSHOTS = 400  # in a curve over training


@dataclass(frozen=True)
class View:
    """A page of the tab."""

    name: str
    title: str
    order: int
    guide: str  # how to read it
    missing: str = ""  # how to get such records; without it, the page is offered only where there are some
    _: KW_ONLY
    cards: Callable[..., Iterable["Card"]]  # given the runs and the `Controls`
    slimmed: Callable[[Any], Any] | None = None  # what the Images tab's figures over training need of an older record


def values_of(records: Iterable[Any], *paths: str) -> list[tuple[Any, ...]]:
    """Give a row per record: itself, then its values at dotted paths, or ``None``. The path "" is the whole record."""

    def into(value: Any, key: str) -> Any:
        return value.get(key) if isinstance(value, dict) else getattr(value, key, None) if key else value

    return [(record, *(reduce(into, path.split("."), record) for path in paths)) for record in records]


@dataclass(frozen=True, eq=False)
class RunRecords:
    """One run's records of one kind, in step order. They may be in memory or still on disk."""

    items: Sequence[Any]  # each has a `step` and a `series`
    read: Callable[..., list[tuple[Any, ...]]] = values_of
    key: str = ""
    name: str = ""
    colour: str = BLUE
    first_step: int | None = None  # of the run, if `items` leaves no record out
    trained: bool = True  # False for a model that was only inspected

    def only(self, series: str) -> "RunRecords":
        return replace(self, items=[item for item in self.items if item.series == series])

    def at(self, step: int) -> Any:
        """Load the last record up to ``step``; ``None`` if there is none."""
        return next((row[1] for row in self.read([item for item in self.items if item.step <= step][-1:], "")), None)

    def fields(self, *paths: str, most: int | None = MOST_SNAPSHOTS) -> list[tuple[Any, ...]]:
        """Read a row of step and values from every record, or every 2nd, 4th, ... to stay within ``most``."""
        stride = 1  # as a run grows the choice stays the same, and so stays cached
        while most and len(self.items) > most * stride:
            stride *= 2
        return [(item.step, *rest) for item, *rest in self.read([*self.items[:-1:stride], *self.items[-1:]], *paths)]

    def window(self, step: int) -> str:
        """Say which steps the record at ``step`` covers, for a kind that covers all since the one before."""
        if not self.trained:
            return f"step {step:,}"
        first = max((item.step + 1 for item in self.items if item.step < step), default=0)
        if self.first_step is None or first < self.first_step:  # a resumed window began before the restart
            return f"the steps up to {step:,}"
        return f"steps {first:,}–{step:,}" if first < step else f"step {step:,}"

    def line(self, x: Any, y: Any, name: str, role: str = "", **style: Any) -> Line:
        """Make a curve in the run's colour. ``role`` identifies it if ``name`` holds values that change."""
        return Line(x, y, self.says(name) if name else "", self.colour, key=f"{self.key} {role or name}", **style)

    def says(self, text: str) -> str:
        """Put the run's name before a text. It has none where it is shown alone."""
        return f"{self.name}: {text}" if self.name else text


@dataclass(frozen=True)
class Card:
    """One figure, which is drawn only when it is asked for."""

    title: str
    draw: Callable[[], Figure]
    run: str | None = None  # the key, if it is about one run alone
    moves: bool = False  # with the step slider
    wide: bool = False
    tag: str = ""  # in the Images tab; cards with one tag are stacked, and those without are left out
    extras: Callable[[], dict[str, Any]] = dict  # for the tab: any of "verdict", "alerts", "text" and "facts"

    def figure(self) -> Figure:
        with np.errstate(all="ignore"):  # a broken run's zeros and NaNs become gaps
            return replace(self.draw(), title=self.title)


@dataclass
class Controls:
    """Gives a view what the user chose, and notes the controls and notices that its page needs."""

    query: Mapping[str, str]
    still: bool = False  # for the Images tab, which has no controls
    controls: list[dict[str, Any]] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)

    def pick(self, name: str, label: str, options: Mapping[str, str], default: str | None = None) -> str:
        """Return one of the keys of ``options``: the user's, else ``default``, else the first."""
        value = next((key for key in (self.query.get(name), default, *options) if key in options), "0")
        self.controls.append({"name": name, "label": label, "value": value, "options": list(options.items())})
        return str(value)

    def series(self, name: str, label: str, runs: Sequence[RunRecords], best: str = "") -> list[RunRecords]:
        """Choose among splits or axes, by default the one that most runs have. Return the runs that have it."""
        had = [{item.series for item in run.items} for run in runs]
        options = sorted(set().union(*had))
        usual = max(options, key=lambda series: (sum(series in each for each in had), series == best))
        chosen = self.pick(name, label, {series: series for series in options}, usual)
        for run, each in zip(runs, had, strict=True):
            if chosen not in each:
                self.notices.append(run.says(f"not drawn, since it has no “{chosen}”, only {', '.join(sorted(each))}."))
        return [run.only(chosen) for run, each in zip(runs, had, strict=True) if chosen in each]

    def snapshot(self, runs: Sequence[RunRecords]) -> dict[RunRecords, Any]:
        """Choose a step, by default the latest. Return each run's last record up to it."""
        steps, asked = sorted({item.step for run in runs for item in run.items}), self.query.get("step", "")
        step = min(steps, key=lambda step: abs(step - int(asked))) if asked.isdecimal() else steps[-1]
        self.controls.append({"name": "step", "label": "Step", "value": step, "steps": steps})
        records = {run: run.at(step) for run in runs}
        late = [run for run, record in records.items() if record is None]
        self.notices += [run.says(f"not drawn, since it has no snapshot up to step {step:,}.") for run in late]
        return {run: record for run, record in records.items() if record is not None}

    def refuse_unknown(self) -> None:
        """Raise `SetupError` for a choice that no control took."""
        known = {control["name"]: dict(control.get("options", ())) for control in self.controls}
        for name, value in self.query.items():
            if name not in known:
                raise SetupError(f"These figures have no choice `{name}`. They have: {', '.join(known) or 'none'}.")
            if not (value.isdecimal() if name == "step" else value in known[name]):
                raise SetupError(f"`{name}` cannot be {value}. It takes {', '.join(known[name]) or 'a step':.200}.")


def over_training(title: str, runs: Sequence[RunRecords], y: Axis | str, note: str = "", **names: str) -> Card:
    """Make a card with up to four fields of each run's records against the step. ``names`` gives their legend."""

    def draw() -> Figure:
        lines = []
        for run in runs:
            steps, *columns = np.array(run.fields(*names), dtype=float).reshape(-1, len(names) + 1).T
            for values, name, dash in zip(columns, names.values(), ("solid", "dash", "dot", "dashdot"), strict=False):
                lines += [run.line(steps, values, name, dash=dash)] if np.isfinite(values).any() else []
        return (
            Figure([Panel(lines, STEP, y)], note=note + thinning(runs))
            if lines
            else Figure([], note="None was logged.")
        )

    return Card(title, draw)


def legend_key(name: str, marker: str) -> Line:
    """Make an entry of the legend that explains a marker which several curves use."""
    return Line([np.nan], [np.nan], name, GREY, dash="none", marker=marker)


def thinning(runs: Iterable[RunRecords]) -> str:
    """Word a note for a figure that leaves snapshots out."""
    thin = any(len(run.items) > MOST_SNAPSHOTS for run in runs)
    return " Evenly spaced snapshots are drawn here. The slider reaches all of them." if thin else ""


def shown_steps(records: Mapping[RunRecords, Any], windows: bool = False) -> str:
    """Say of which step each run's record is, or which steps it covers."""
    said = {run: run.window(r.step) if windows else f"step {r.step:,}" for run, r in records.items()}
    usual = max(said.values(), key=list(said.values()).count, default="")
    others = "; ".join(run.says(text) for run, text in said.items() if text != usual)
    return f"{usual} (but {others})" if others else usual


def block_axis(names: Sequence[str], top: float = 0.0) -> Axis:
    """Make an axis of rows, with room for ``top`` more."""
    plain = list(names) == row_names(len(names))
    return Axis("block", whole=True, range=(-0.5, max(len(names), 1) - 0.5 + top), names=() if plain else names)
