"""What a view's ``cards`` function is given and returns. The tab, the report, images and notebooks all call it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

import numpy as np

from lightning_hstats.errors import SetupError
from lightning_hstats.figures import Figure, Line
from lightning_hstats.figures.style import BLUE
from lightning_hstats.records.layers import RowCalls, row_names

MOST_POINTS = 400  # in a curve over training


@dataclass(frozen=True)
class View:
    """A page of the tab."""

    name: str
    title: str
    order: int
    guide: str  # how to read it
    missing: str = ""  # how to get such records
    _: KW_ONLY
    cards: Callable[..., Iterable["Card"]]  # given the runs and the `Controls`
    # What the Images tab's figures over training need of an older record. Without it, only the latest two are kept.
    slimmed: Callable[[Any], Any] | None = None


def values_of(records: Iterable[Any], *paths: str) -> list[tuple[Any, ...]]:
    """Give a row per record: itself, then its values at dotted paths, or ``None``. The path "" is the whole record."""
    return [(record, *(_value_at(record, path) for path in paths)) for record in records]


def _value_at(value: Any, path: str) -> Any:
    for key in filter(None, path.split(".")):
        value = value.get(key) if isinstance(value, dict) else getattr(value, key, None)
    return value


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
    has_steps: bool = True  # False for one inspected model, of whose training nothing is known
    layers: RowCalls = None  # the model's, for the records of 0.1.0 and 0.2.0 that do not name their rows
    has_other_objective: bool = False  # the step's own loss is not that of the loss curves

    def only(self, series: str) -> "RunRecords":
        return replace(self, items=[item for item in self.items if item.series == series])

    def at(self, step: int) -> Any:
        """Load the last record up to ``step``; ``None`` if there is none."""
        earlier = [item for item in self.items if item.step <= step]
        return next((record for _, record in self.read(earlier[-1:], "")), None)

    def fields(self, *paths: str, most: int | None = MOST_POINTS) -> list[tuple[Any, ...]]:
        """Read a row of step and values from every record, or every 2nd, 4th, ... to stay within ``most``."""
        stride = 1  # as a run grows the choice stays the same, and so stays cached
        while most and len(self.items) > most * stride:
            stride *= 2
        chosen = [*self.items[:-1:stride], *self.items[-1:]]
        return [(item.step, *values) for item, *values in self.read(chosen, *paths)]

    def layers_of(self, rows: int, own: RowCalls) -> RowCalls:
        """Return the block and call of each of a record's ``rows``, given those that it names itself."""
        if own is None and self.layers is not None and len(self.layers) == rows:
            return self.layers
        return own

    def row_names(self, rows: int, own: RowCalls) -> list[str]:
        return row_names(rows, self.layers_of(rows, own))

    def moment(self, step: int) -> str:
        """Say at which step a record was taken, if that means anything."""
        return f"step {step:,}" if self.has_steps else ""

    def window_start(self, step: int) -> int:
        """Return the first step that the record at ``step`` may cover, if it covers all since the one before."""
        return max((item.step + 1 for item in self.items if item.step < step), default=0)

    def window(self, step: int) -> str:
        """Say which steps that record covers."""
        if not self.trained:
            return self.moment(step)
        first = self.window_start(step)
        if self.first_step is None or first < self.first_step:  # a resumed window began before the restart
            return f"the steps up to {step:,}"
        return f"steps {first:,}–{step:,}" if first < step else f"step {step:,}"

    def line(self, x: Any, y: Any, name: str, role: str = "", **style: Any) -> Line:
        """Make a curve in the run's colour. ``role`` identifies it if ``name`` holds values that change."""
        legend = self.says(name) if name else ""
        return Line(x, y, legend, self.colour, key=f"{self.key} {role or name}", run=self.key, **style)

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
    extras: Callable[[], dict[str, Any]] = dict  # what the tab shows beside the figure, such as "verdict" or "facts"

    def figure(self) -> Figure:
        with np.errstate(all="ignore"):  # a broken run's zeros and NaNs become gaps
            return replace(self.draw(), title=self.title)


@dataclass
class Controls:
    """Gives a view what the user chose, and notes the controls and notices that its page needs."""

    query: Mapping[str, str]
    for_images: bool = False  # the Images tab has no controls
    names_runs: bool = False  # in legends, even if there is only one
    shown: list[dict[str, Any]] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)

    def pick(self, name: str, label: str, options: Mapping[str, str], default: str | None = None) -> str:
        """Return one of the keys of ``options``: the user's, else ``default``, else the first."""
        if self.query.get(name) in options:
            value = self.query[name]
        elif default is not None and default in options:
            value = default
        else:
            value = next(iter(options), "0")
        self.shown.append({"name": name, "label": label, "value": value, "options": list(options.items())})
        return value

    def series(self, name: str, label: str, runs: Sequence[RunRecords], best: str = "") -> list[RunRecords]:
        """Choose among splits or axes, by default the one that most runs have. Return the runs that have it."""
        had = {run: sorted({item.series for item in run.items}) for run in runs}
        options = sorted({series for own in had.values() for series in own})
        usual = max(options, key=lambda series: (sum(series in own for own in had.values()), series == best))
        chosen = self.pick(name, label, {series: series for series in options}, usual)
        for run, own in had.items():
            if chosen not in own:
                self.notices.append(run.says(f"not shown, since there is no “{chosen}”, only {', '.join(own)}."))
        return [run.only(chosen) for run, own in had.items() if chosen in own]

    def snapshot(self, runs: Sequence[RunRecords]) -> dict[RunRecords, Any]:
        """Choose a step, by default the latest. Return each run's last record up to it."""
        steps = sorted({item.step for run in runs for item in run.items})
        asked = self.query.get("step", "")
        step = min(steps, key=lambda step: abs(step - int(asked))) if asked.isdecimal() else steps[-1]
        offered = steps if any(run.has_steps for run in runs) else []
        self.shown.append({"name": "step", "label": "Step", "value": step, "steps": offered})
        records = {}
        for run in runs:
            record = run.at(step)
            if record is None:
                self.notices.append(run.says(f"not shown, since there is no snapshot up to step {step:,}."))
            else:
                records[run] = record
        return records

    def refuse_unknown(self) -> None:
        """Raise `SetupError` for a choice that no control took."""
        known = {control["name"]: dict(control.get("options", ())) for control in self.shown}
        for name, value in self.query.items():
            if name not in known:
                raise SetupError(f"These figures have no choice `{name}`. They have: {', '.join(known) or 'none'}.")
            valid = value.isdecimal() if name == "step" else value in known[name]
            if not valid:
                raise SetupError(f"`{name}` cannot be {value}. It takes {', '.join(known[name]) or 'a step':.200}.")
