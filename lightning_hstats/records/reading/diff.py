"""Where two runs diverge: the first step and signal that differ, and how the gap grows."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import numpy as np

from lightning_hstats.errors import SetupError
from lightning_hstats.figures.style import counted, visible
from lightning_hstats.records.base import Array, for_json
from lightning_hstats.records.reading import Run, sweeps, tables
from lightning_hstats.records.signals import CHECKSUM_MODULUS, in_words, source_of

_DATA = ("tokens", "checksum")
_STATES = ("norm", "jump", "norm_max", "jump_max", "first_norm")
_UPDATE = ("learning_rate", "block_learning_rate", "update_ratio", "weight_norm", "outer_weight_norm")
_GROWTH = 4  # the gap is shown after 1, 4, 16, ... steps
_MOST_HYPERPARAMETERS = 12


class _Column(NamedTuple):
    signal: str
    row: str | None = None  # such as "3" or "3 (call 2)"

    @property
    def layer(self) -> int | None:
        return None if self.row is None else int(self.row.split()[0])

    def __str__(self) -> str:
        return in_words(self.signal, self.row)


@dataclass(frozen=True, kw_only=True)
class Gap:
    """The relative differences at one step."""

    step: int
    loss: float
    largest: float  # of all signals


@dataclass(frozen=True, kw_only=True)
class Difference:
    """How two runs compare. Where they agree, ``step`` and ``signal`` are None."""

    step: int | None = None
    signal: str | None = None  # "data" if the batches are the first to differ
    layer: int | None = None
    values: tuple[float, float] | None = None
    difference: float | None = None  # over the larger of the two values
    same_data: bool | None  # on all common steps; None if a run is of a release that stored no checksum
    data_step: int | None = None  # the first on which the batches differ
    common_steps: int
    gaps: list[Gap] = field(default_factory=list)
    hyperparameters: dict[str, tuple[Any, Any]]
    summary: str

    def as_json(self) -> str:
        return json.dumps(for_json({"agree": self.step is None, **asdict(self)}), indent=2)

    def __str__(self) -> str:
        lines = [self.summary]
        if self.gaps:
            lines += ["", f"{'step':>9}  {'loss':>10}  {'largest difference':>18}"]
            lines += [f"{gap.step:>9,}  {_percent(gap.loss):>10}  {_percent(gap.largest):>18}" for gap in self.gaps]
        if self.hyperparameters:
            shown = list(self.hyperparameters.items())[:_MOST_HYPERPARAMETERS]
            lines += ["", "Hyperparameters that differ:", *(f"  {key}: {a} vs. {b}" for key, (a, b) in shown)]
            if more := len(self.hyperparameters) - len(shown):
                lines.append(f"  and {more:,} more, which --json lists")
        return "\n".join(map(visible, lines))


def diff(first: Run, second: Run, tolerance: float = 0.0) -> Difference:
    """Compare the signals of the steps that both runs have. Raises `SetupError` if there are none.

    Args:
        tolerance: The relative difference up to which two values agree. The batches must always be equal.
    """
    (steps_a, a), (steps_b, b) = _columns(first), _columns(second)
    steps, in_a, in_b = np.intersect1d(steps_a, steps_b, return_indices=True)
    if not len(steps):
        raise SetupError(f"The runs have no step in common: one has {_span(steps_a)}, and the other {_span(steps_b)}.")
    columns = list(_in_order([column for column in a if column in b], [*_own_signals(first), *_own_signals(second)]))
    pairs = np.array([[a[column][in_a], b[column][in_b]] for column in columns]).transpose(1, 2, 0)
    gaps, is_data = _relative(*pairs), np.array([column.signal in _DATA for column in columns])

    other_data = (gaps[:, is_data] > 0).sum(1) > 0
    data_step = int(steps[other_data.argmax()]) if other_data.any() else None
    same_data = data_step is None if other_data.any() or _Column("checksum") in columns else None
    own, others = sweeps.differences([first.hyperparameters, second.hyperparameters])
    common: dict[str, Any] = {
        "same_data": same_data,
        "data_step": data_step,
        "common_steps": len(steps),
        "hyperparameters": {key: (own.get(key), others.get(key)) for key in own | others},
    }
    data = {True: "Same data.", False: "", None: "The data cannot be compared, since a run has no checksums."}
    ranges = "" if np.array_equal(steps_a, steps_b) else f"One run has {_span(steps_a)}, the other {_span(steps_b)}."
    differs = gaps > np.where(is_data, 0, tolerance)
    blocks = [len(run.starts[-1].blocks) if run.starts else 0 for run in (first, second)]
    if all(blocks) and blocks[0] != blocks[1] and not other_data[0]:
        sentence = f"The models differ: one has {counted(blocks[0], 'block')}, and the other {blocks[1]}."
        summary = _joined(data[same_data], sentence, ranges)
        return Difference(step=int(steps[0]), signal="blocks", summary=summary, **common)
    if not differs.any():
        largest = float(np.nanmax(gaps, initial=0))
        within = f" The largest difference is {_percent(largest)}." if largest else ""
        sentence = f"The runs agree on {counted(len(steps), 'step')}.{within}"
        return Difference(summary=_joined(data[same_data], sentence, ranges), **common)

    at = int(differs.any(1).argmax())
    index, step = int(differs[at].argmax()), int(steps[at])
    column, (one, other) = columns[index], pairs[:, at, index].tolist()
    until = f"{'Within the tolerance' if tolerance else 'Equal'} until step {steps[at - 1]:,}." if at else ""
    common["gaps"] = _growth(steps[at:], gaps[at:, ~is_data], [each for each in columns if each.signal not in _DATA])
    if is_data[index]:
        summary = _joined(until, f"At step {step:,} the batches differ.", ranges)
        return Difference(step=step, signal="data", summary=summary, **common)
    size = f"differs by {_percent(gaps[at, index])}" if np.isfinite(gaps[at, index]) else "is finite in only one run"
    sentence = f"At step {step:,} the {column} {size} ({one:.7g} vs. {other:.7g})"
    if column.signal in _STATES:
        later = (each for each, moved in zip(columns[index:], differs[at, index:], strict=True) if moved)
        if any(each.signal in _STATES and each.row != column.row for each in later):
            sentence += ", and later blocks follow"
    later_data = "" if data_step is None else f"The batches are the same until they differ at step {data_step:,}."
    return Difference(
        step=step,
        signal=column.signal,
        layer=column.layer,
        values=(one, other),
        difference=float(gaps[at, index]),
        summary=_joined(data[same_data], until, f"{sentence}.", later_data, ranges),
        **common,
    )


def _columns(run: Run) -> tuple[Array, dict[_Column, Array]]:
    """Return a run's steps, and each signal's values on them."""
    windows = list(run.signals)
    if not windows:
        raise SetupError(f"The run {run.label} has no per-step signals to compare. `SpikeAlerts` records them.")
    columns = {_Column(*key): values.astype(float) for key, values in tables.signal_columns(windows).items()}
    if _Column("checksum") in columns:  # so that it does not depend on how documents are packed into rows
        columns[_Column("checksum")] %= CHECKSUM_MODULUS
    return np.concatenate([window.steps for window in windows]), columns


def _own_signals(run: Run) -> list[str]:
    """Return the sources' losses and the signals of users' monitors. Two runs may well have different probes."""
    return [signal.name for signal in run.signals[-1].declared if signal.bad and not signal.on_probe]


def _in_order(columns: list[_Column], declared: list[str]) -> Iterator[_Column]:
    """Yield the columns to compare, in the order in which a step computes them."""

    def named(*names: str) -> list[_Column]:
        return [column for name in names for column in columns if column.signal == name]

    states = [column for norm in named("norm") for name in _STATES if (column := _Column(name, norm.row)) in columns]
    sources = [column for column in columns if source_of(column.signal)]
    gradients = [*named("head_grad_norm"), *named("block_grad_norm")[::-1], *named("embedding_grad_norm", "grad_norm")]
    # Releases up to 0.3.0 did not mark what is measured on the probe.
    on_probe = ("max_logit", "min_entropy", "max_load", "idle_experts", "output_entropy")
    own = named(*(name for name in declared if name not in on_probe))
    yield from dict.fromkeys([*named(*_DATA), *states, *named("loss"), *sources, *gradients, *named(*_UPDATE), *own])


def _relative(a: Array, b: Array) -> Array:
    """NaN where either was not measured, and infinity where only one is finite."""
    with np.errstate(invalid="ignore"):
        gaps = np.where(a == b, 0.0, np.abs(a - b) / np.maximum(np.abs(a), np.abs(b)))
    return np.where((np.isinf(a) & np.isfinite(b)) | (np.isfinite(a) & np.isinf(b)), np.inf, gaps)


def _growth(steps: Array, gaps: Array, columns: list[_Column]) -> list[Gap]:
    places = sorted({0, len(steps) - 1, *(_GROWTH**power for power in range(16) if _GROWTH**power < len(steps))})
    losses = gaps[:, columns.index(_Column("loss"))]
    largest = np.fmax.reduce(gaps, axis=1)
    return [Gap(step=int(steps[at]), loss=float(losses[at]), largest=float(largest[at])) for at in places]


def _percent(share: float) -> str:
    """Write a relative difference.

    >>> _percent(0.004), _percent(1.2e-7), _percent(0)
    ('0.4%', '0.000012%', '0%')
    """
    if not np.isfinite(share):
        return "–" if np.isnan(share) else "not finite"
    return f"{np.format_float_positional(100 * share, 2, fractional=False, trim='-')}%"


def _span(steps: Array) -> str:
    return f"steps {steps.min():,} to {steps.max():,}"


def _joined(*sentences: str) -> str:
    return " ".join(filter(None, sentences))
