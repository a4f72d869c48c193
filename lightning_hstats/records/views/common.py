"""The axes, marks and captions that several views share."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from lightning_hstats.figures import Axis, Figure, Guide, Heatmap, Line, Panel
from lightning_hstats.figures.style import GREY, MAGENTA, TOKEN_LETTERS
from lightning_hstats.records.base import Array
from lightning_hstats.records.layers import row_names
from lightning_hstats.records.views.cards import MOST_POINTS, Card, RunRecords

STEP = Axis("step", whole=True)
_DASHES = ("solid", "dash", "dot", "dashdot")
_ROWS_PER_PANEL = 18  # whose labels fit beside a panel of the usual height
_TALLEST_PANEL = 2.7
_TOKEN_ID = re.compile(r"<\d+>")


def block_axis(names: Sequence[str]) -> Axis:
    """Make an axis with a place for each of some rows."""
    are_numbers = list(names) == row_names(len(names))
    return Axis("block", whole=True, range=(-0.5, max(len(names), 1) - 0.5), names=() if are_numbers else names)


def height_for(rows: int) -> float:
    """Return the height of a panel that labels each of its rows."""
    return float(np.clip(rows / _ROWS_PER_PANEL, 1, _TALLEST_PANEL))


def legend_key(name: str, marker: str) -> Line:
    """Make an entry of the legend that explains a marker which several curves use."""
    return Line([np.nan], [np.nan], name, GREY, dash="none", marker=marker)


def not_finite_cells(broken: Array, x: Any = None) -> Iterator[Heatmap]:
    """Colour the cells of a heatmap that are ``broken``, if there are any. Left blank, they would give no reason."""
    if broken.any():
        yield Heatmap(np.where(broken, 0, np.nan), x=x, colours=[MAGENTA], kinds=["not finite"])


def caption(*parts: str) -> str:
    """Join the parts of a subtitle that are not empty."""
    return "; ".join(part for part in parts if part)


def token_note(words: Iterable[str], most: int | None = TOKEN_LETTERS) -> str:
    """Explain the signs that stand for some of these tokens' text, when `token_label` cuts it to ``most`` letters."""
    words, notes = set(words), []
    if most and any(" " in word for word in words):
        notes.append("␣ is a space.")
    if most and "" in words:
        notes.append("… alone is a token that holds only the first bytes of a character.")
    if most and any(len(word) > most for word in words):
        notes.append("… after text marks a long token that is cut short.")
    if ids := sorted(word for word in words if _TOKEN_ID.fullmatch(word)):
        why = "Pass tokenizer= to see text." if len(ids) == len(words) else "Such a token has no text of its own."
        notes.append(f"{ids[0]} is the token with id {ids[0][1:-1]}. {why}")
    return " ".join(notes)


def shown_steps(records: Mapping[RunRecords, Any], windows: bool = False) -> str:
    """Say of which step each run's record is, or which steps it covers."""
    said = {run: run.window(record.step) if windows else run.moment(record.step) for run, record in records.items()}
    if not all(said.values()):
        return caption(*(run.says(text) for run, text in said.items() if text))
    usual = max(said.values(), key=list(said.values()).count, default="")
    others = caption(*(run.says(text) for run, text in said.items() if text != usual))
    return f"{usual} ({others})" if others else usual


def with_steps(runs: Iterable[RunRecords]) -> list[RunRecords]:
    """Keep the runs that can be drawn over training."""
    return [run for run in runs if run.has_steps]


def has_values(runs: Iterable[RunRecords], *paths: str) -> bool:
    """Whether some run has logged any of these fields."""
    return any(value is not None for run in runs for _, *values in run.fields(*paths) for value in values)


def thinning(runs: Iterable[RunRecords]) -> str:
    """Word a note for a figure that leaves snapshots out."""
    if any(len(run.items) > MOST_POINTS for run in runs):
        return " Evenly spaced snapshots are drawn here. The tab's slider reaches all of them."
    return ""


def probe_changes(run: RunRecords) -> list[int]:
    """Return the steps of the snapshots whose probe is not that of the one before."""
    probes = [(step, ids) for step, ids in run.fields("token_ids") if ids is not None]
    return [step for (_, before), (step, ids) in pairwise(probes) if not np.array_equal(before, ids)]


def new_probe_guides(run: RunRecords) -> list[Guide]:
    return [Guide(step, run.says("new probe"), colour=run.colour, run=run.key) for step in probe_changes(run)]


def over_training(
    title: str, runs: Sequence[RunRecords], y: str, legends: Mapping[str, str], note: str = ""
) -> Iterator[Card]:
    """Give a card with up to four fields of each run's records against the step. ``legends`` names them by path."""

    def draw() -> Figure:
        lines, guides = [], []
        for run in with_steps(runs):
            steps, *columns = np.array(run.fields(*legends), dtype=float).reshape(-1, len(legends) + 1).T
            gaps = np.searchsorted(steps, probe_changes(run))  # no line joins the values of two probes
            steps = np.insert(steps, gaps, steps[gaps])
            guides += new_probe_guides(run)
            for values, name, dash in zip(columns, legends.values(), _DASHES, strict=False):
                if np.isfinite(values).any():
                    lines.append(run.line(steps, np.insert(values, gaps, np.nan), name, dash=dash))
        if not lines:
            return Figure([], note="No finite value was logged.")
        return Figure(
            [Panel([*lines, *guides], STEP, Axis(y, from_zero=y.startswith("share")))], note=note + thinning(runs)
        )

    if has_values(with_steps(runs), *legends):
        yield Card(title, draw)
