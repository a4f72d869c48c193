"""What a view is made of: cards, and the choices that shape them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lightning_hstats.dashboard import plots
from lightning_hstats.dashboard.runs import Shown, fields, thinned
from lightning_hstats.records.events import Entry

Content = dict[str, Any]  # any of "figure", "note", "verdict", "alerts", "text" and "facts"


@dataclass(frozen=True)
class Card:
    """One box of a page. It is drawn only if it is asked for, and a failure stays inside it."""

    title: str
    draw: Callable[[], Content]
    run: Shown | None = None  # if it is about one run alone
    moves: bool = False  # with the step slider
    wide: bool = False


class Choices:
    """Gives a view what the user chose, and notes the controls that the page must offer for it."""

    def __init__(self, query: Mapping[str, str]) -> None:
        self.query = query
        self.controls: list[dict[str, Any]] = []

    def pick(self, name: str, label: str, options: Mapping[str, str], default: str | None = None) -> str:
        """One of the keys of ``options``: the first, unless there is a ``default``."""
        value = next(key for key in (self.query.get(name), default, *options) if key in options)
        if len(options) > 1:
            self.controls.append({"name": name, "label": label, "value": value, "options": list(options.items())})
        return str(value)

    def block(self, blocks: int) -> int:
        """A block, or -1 for each run's last."""
        return int(self.pick("block", "Block", {"-1": "last"} | {str(i): str(i) for i in range(blocks)}))

    def step(self, entries: Iterable[Sequence[Entry]]) -> int:
        """One of the steps at which any run has a record: the latest, unless the user chose."""
        steps = sorted({entry.step for run in entries for entry in run})
        asked = self.query.get("step", "")
        value = min(steps, key=lambda step: abs(step - int(asked))) if asked.isdecimal() else steps[-1]
        self.controls.append({"name": "step", "label": "Step", "value": value, "steps": steps})
        return value


def having(runs: Sequence[Shown], kind: Any, series: str | None = None) -> dict[Shown, list[Entry]]:
    """The runs that have records of a kind, with those records."""
    return {run: entries for run in runs if (entries := run.of(kind, series))}


def over_training(title: str, found: Mapping[Shown, Sequence[Entry]], unit: str, **names: str) -> Card:
    """A card with up to three fields of each run's records, against the step. ``names`` gives their legend."""

    def draw() -> Content:
        traces = []
        for run, entries in found.items():
            rows = fields(thinned(entries), *names)
            for column, (name, dash) in enumerate(zip(names.values(), ("solid", "dash", "dot"), strict=False), 1):
                values = [row[column] for row in rows]
                if any(value is not None for value in values):
                    steps = [row[0].step for row in rows]
                    traces.append(plots.line(steps, values, legend(run, found, name), run.colour, dash=dash))
        if not traces:
            return {"note": "None was logged."}
        return {"figure": plots.figure(traces, plots.axis("step"), plots.axis(unit)), "note": thinning(found)}

    return Card(title, draw)


def legend(run: Shown, among: Mapping[Shown, Any], name: str) -> str:
    """The name of a curve, which needs its run's only where there are several."""
    return f"{plots.text(run.label)}: {name}" if len(among) > 1 else name


def thinning(found: Mapping[Shown, Sequence[Entry]]) -> str:
    """A note for a figure that leaves snapshots out."""
    thin = any(len(thinned(entries)) < len(entries) for entries in found.values())
    return "Evenly spaced snapshots are drawn here. The slider reaches all of them." if thin else ""
