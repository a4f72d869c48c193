"""Figures of per-step signals. They know a signal only by its declaration, so a user's own is drawn like any other."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from lightning_hstats.figures import Axis, Figure, Guide, Heatmap, Panel
from lightning_hstats.figures.style import BLUE, MAGENTA, ORANGE
from lightning_hstats.records.base import Array
from lightning_hstats.records.layers import aligned, row_name
from lightning_hstats.records.signals import LABELS, Signal, label_of, source_of
from lightning_hstats.records.views.cards import Card, Controls, RunRecords, View
from lightning_hstats.records.views.common import STEP, block_axis, not_finite_cells

_COLUMNS = 600  # of a figure over steps
_SAMPLED_RECORDS = 8  # in which a run's signals are looked for
_GAP = 4  # times the usual distance between two columns, from which steps are missing
_MOST_BANDS = 50
# These have figures even in records of 0.1.0, which declare no signals. Any other that is not declared is a helper.
ALWAYS_DRAWN = ("loss", "grad_norm", "learning_rate", "norm", "norm_max", "jump", "jump_max", "first_norm")


@dataclass(frozen=True)
class SignalHistory:
    """A signal at the steps where it was measured."""

    steps: Array  # [steps]
    values: Array  # [steps, rows], with one row for a signal per step
    names: list[str]  # of the rows
    note: str = ""  # how it was pooled

    def of_block(self, block: int | None, call: int | None) -> Array:
        """Return the ``[steps, 1]`` values of one row, or all rows if it names none."""
        if block is None or row_name(block, call) not in self.names:
            return self.values
        return self.values[:, [self.names.index(row_name(block, call))]]


def declarations(runs: Sequence[RunRecords]) -> dict[str, Signal]:
    """Find the signals that some runs have stored, with their labels. The loss comes first, and users' own last."""
    found: dict[str, Signal] = {}
    for run in runs:
        for _, per_block, per_step, declared in run.fields("per_layer", "per_step", "declared", most=_SAMPLED_RECORDS):
            known = {signal.name: signal for signal in declared or ()}
            for name in (*per_step, *per_block):
                if source_of(name):  # the Data view has it
                    continue
                if name not in found and (name in known or name in ALWAYS_DRAWN):
                    signal = known.get(name) or Signal(name, per="block" if name in per_block else "step")
                    found[name] = replace(signal, label=label_of(name, signal.label))
    return {name: found[name] for name in (*LABELS, *found) if name in found}


def is_measured(run: RunRecords, signal: Signal) -> bool:
    """Whether a run has a value of a signal. A model without experts stores their signals too, as NaN."""
    for most in (_SAMPLED_RECORDS, None):  # a sample can miss a periodic signal
        if any(values is not None and not np.isnan(values).all() for _, values in run.fields(_path(signal), most=most)):
            return True
    return False


def _path(signal: Signal) -> str:
    return f"per_layer.{signal.name}" if signal.per == "block" else f"per_step.{signal.name}"


def signal_history(run: RunRecords, signal: Signal) -> SignalHistory:
    """Read one signal from all of a run's records."""
    per_block = signal.per == "block"
    all_steps, parts, all_layers = [np.empty(0, int)], [], []
    for _, steps, values, layers in run.fields("steps", _path(signal), "layers", most=None):
        if values is not None and values.size:
            all_steps.append(steps)
            parts.append(values.reshape(len(steps), -1))
            all_layers.append(layers if per_block else None)
    values, names = aligned(parts, all_layers)
    measured = ~np.isnan(values).all(1)
    return SignalHistory(np.concatenate(all_steps)[measured], values[measured], names)


def pooled(history: SignalHistory, signal: Signal) -> SignalHistory:
    """Reduce a history to columns that keep the worst value, with NaN where steps are missing."""
    steps, values = history.steps, history.values
    width = math.ceil((np.ptp(steps) + 1) / _COLUMNS) if len(steps) > _COLUMNS else 1
    firsts = np.flatnonzero(np.diff(steps // width, prepend=-1))
    middles = np.add.reduceat(steps, firsts) // np.diff(firsts, append=len(steps))
    worse, worst_is = _worse(signal)
    worst = worse.reduceat(values, firsts)
    worst[np.logical_or.reduceat(np.isinf(values), firsts)] = np.inf
    # A gap gets an empty column at each end, or its neighbours would be stretched over it.
    usual = np.median(np.diff(middles)) if len(middles) > 1 else 1
    gaps = np.flatnonzero(np.diff(middles) > _GAP * usual)
    places = np.repeat(gaps + 1, 2)
    ends = np.stack([middles[gaps] + usual, middles[gaps + 1] - usual], 1).ravel()
    return SignalHistory(
        np.insert(middles.astype(float), places, ends),
        np.insert(worst, places, np.nan, axis=0),
        history.names,
        f"Each point is the {worst_is} value of {width:,} steps, so no spike is lost." if width > 1 else "",
    )


def _worse(signal: Signal) -> tuple[np.ufunc, str]:
    """Return the function that keeps the worse of two values, and a word for the worst."""
    return (np.fmin, "smallest") if signal.bad == "low" else (np.fmax, "largest")


def heatmaps(history: SignalHistory, signal: Signal, relative: bool = False) -> list[Heatmap]:
    """Colour a history by value, or against each row's median. Values that are not finite stand out."""
    z = history.values.T
    if relative:
        median = np.ma.median(np.ma.masked_invalid(z), axis=1, keepdims=True).filled(np.nan)
        bar = Axis(f"{signal.label} / median", log=True, range=(0.25, 4))
        cells = Heatmap(z / median, bar, x=history.steps, colours=(BLUE, "#c8c8c8", ORANGE))
    else:
        cells = Heatmap(z, Axis(signal.label, log=signal.scale == "log"), x=history.steps)
    return [cells, *not_finite_cells(np.isinf(z), history.steps)]


def not_finite_bands(steps: Array, values: Array, run: RunRecords | None = None) -> Iterator[Guide]:
    """Mark the stretches at which any of ``[steps, ...]`` values is not finite. Among several, name their ``run``."""
    broken = np.isinf(values).reshape(len(steps), -1).any(1)
    stretches = np.flatnonzero(np.diff(broken, prepend=False, append=False)).reshape(-1, 2)
    label, colour, key = "not finite", MAGENTA, ""
    if run is not None and run.name:
        label, colour, key = run.says(label), run.colour, run.key
    for index, (first, stop) in enumerate(stretches[:_MOST_BANDS]):
        yield Guide(steps[first] - 0.5, "" if index else label, to=steps[stop - 1] + 0.5, colour=colour, run=key)


def value_axis(label: str, values: Sequence[Array]) -> Axis:
    """Make an axis that is logarithmic if the values span more than a decade."""
    finite = np.concatenate([np.empty(0), *(part[np.isfinite(part)] for part in values)])
    if not finite.size:
        return Axis(label)
    low, high = float(finite.min()), float(finite.max())
    if low == high > 0:
        return Axis(label, range=(0, 2 * high))
    return Axis(label, log=0 < 10 * low < high)


def cards(runs: Sequence[RunRecords], controls: Controls) -> Iterator[Card]:
    """Give each signal that some run has measured one card, however many runs there are."""
    for signal in declarations(runs).values():
        having = [run for run in runs if is_measured(run, signal)]
        if not having:
            continue
        title = signal.label[0].upper() + signal.label[1:]
        tag = f"hstats_signal/{signal.name}/by_step" if signal.scalar_tag and signal.name not in ALWAYS_DRAWN else ""
        if signal.per == "step":
            yield Card(title, partial(_curves, having, signal), tag=tag)
        elif len(runs) > 1:
            yield Card(f"{title}, worst block", partial(_curves, having, signal))
        else:
            yield Card(f"{title} by block", partial(_by_block, having[0], signal), having[0].key, tag=tag)


def _curves(runs: Sequence[RunRecords], signal: Signal) -> Figure:
    lines, bands, notes = [], list[Guide](), []
    worse, worst_is = _worse(signal)
    for run in runs:
        history = pooled(signal_history(run, signal), signal)
        worst = np.where(np.isinf(history.values).any(1), np.inf, worse.reduce(history.values, axis=1))
        name = run.name or signal.label  # the axis names the signal, and a sweep's legend is long enough
        lines.append(replace(run.line(history.steps, worst, signal.label), name=name))
        bands += not_finite_bands(history.steps, history.values, run)
        notes.append(history.note)
    if len(set(notes)) > 1:
        notes = [run.says(note) for run, note in zip(runs, notes, strict=True) if note]
    y = value_axis(signal.label, [line.y for line in lines])
    subtitle = f"the {worst_is} value of any block" if signal.per == "block" else ""
    return Figure([Panel([*lines, *bands], STEP, y)], subtitle=subtitle, note=" ".join(dict.fromkeys(notes)))


def _by_block(run: RunRecords, signal: Signal) -> Figure:
    history = pooled(signal_history(run, signal), signal)
    return Figure([Panel(heatmaps(history, signal), STEP, block_axis(history.names))], note=history.note)


VIEW = View(
    "signals",
    "Signals",
    10,
    "Each signal over training, by optimizer step. With several runs, a per-block signal shows its worst block. "
    "To see all blocks, choose the signal on the Overview.",
    cards=cards,
    slimmed=lambda record: record,
)
