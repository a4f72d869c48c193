"""Where an incident came from: its rank, batch and token."""

import math
import socket
from dataclasses import dataclass, field
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_hstats.functional.layout import IGNORED
from lightning_hstats.health.signals.collector import PassSummary, StepSummary
from lightning_hstats.health.signals.window import finish
from lightning_hstats.model.discovery.row_fields import source_names
from lightning_hstats.model.discovery.tokens import UNKNOWN_ID
from lightning_hstats.model.discovery.vocabulary import Vocabulary
from lightning_hstats.records.signals import Signal, source_of

_BEFORE, _AFTER = 16, 8  # tokens of text around the culprit
_SAVED_TOKENS = 2**17  # of one step


@dataclass
class Culprit:
    """What one rank saw on the step that decided an alert."""

    rank: int
    moved: float = 0.0  # away from the baseline, on the signal's scale
    place: dict[str, Any] = field(default_factory=dict)  # fields of `Alert`
    batches: list[dict[str, Any]] = field(default_factory=list)
    alone: bool = False  # there are other ranks, and none of them moved
    in_batch: bool = True  # the signal depends on the step's batch
    shared: bool = False  # the signal does not tell ranks apart, as gradients that are already merged do not


@dataclass(frozen=True)
class Change:
    """What an alert says has moved."""

    signal: Signal
    layer: int | None  # a column of `Signals.per_layer`
    value: float
    baseline: float | None  # None if the value is not finite

    @property
    def is_fall(self) -> bool:
        return self.value < (self.baseline or 0)

    def moved(self, values: Any) -> Any:
        """Return how far values lie from the baseline, in the direction of the change. NaN is "not measured"."""
        if self.baseline is None:
            return np.where(values == np.inf, np.inf, 0.0)
        distance = self.signal.scaled(values) - self.signal.scaled(np.array(self.baseline))
        return np.fmax(-distance if self.is_fall else distance, 0.0)


class _Spot(NamedTuple):
    """A pass, and in it a row and a column where they are known."""

    moved: float
    summary: PassSummary
    sample: int | None = None
    position: int | None = None


def find(change: Change, step: StepSummary, rank: int, vocabulary: Vocabulary) -> Culprit | None:
    """Return this rank's candidate, or None if it ran no pass that could be to blame."""
    signal, layer = change.signal, change.layer
    passes = [summary for summary in step.passes if layer is None or layer in summary.rows]
    if not passes:
        return None
    of_tokens, is_own = signal.name in passes[0].signals, signal.merge in ("mean", "max", "min")
    if source := source_of(signal.name):
        spot = _worst_loss(change, passes, source)
        spot = spot._replace(moved=float(change.moved(np.array(spot.moved))))
    elif layer is not None and of_tokens:
        is_extreme = signal.merge in ("max", "min") or change.baseline is None
        spot = _worst_token(change, layer, passes) if is_extreme else _worst_pass(change, layer, passes)
    else:
        # A rank's term of a sum says nothing by itself.
        own = np.ravel(step.values.get(signal.name, math.nan) if is_own else change.value)
        moved = float(change.moved(own[layer or 0] if len(own) > 1 else own[0]))
        # The token with the highest loss is not the one at which a gradient stopped being finite.
        has_no_token = change.baseline is None and signal.name != "loss"
        spot = _Spot(moved, passes[0]) if has_no_token else _worst_loss(change, passes)._replace(moved=moved)
    in_batch = of_tokens or bool(source) or signal.name == "loss" or signal.name.endswith("grad_norm")
    batches = _saved([spot.summary, *(other for other in passes if other is not spot.summary)]) if in_batch else []
    shared = not of_tokens and not is_own
    return Culprit(rank, spot.moved, _place(spot, vocabulary), batches, in_batch=in_batch, shared=shared)


def _place(spot: _Spot, vocabulary: Vocabulary) -> dict[str, Any]:
    summary, position = spot.summary, spot.position
    place: dict[str, Any] = {"host": socket.gethostname(), "epoch": summary.epoch, "batch_idx": summary.batch_idx}
    if summary.is_partial:
        return place
    place |= {"sample": spot.sample, "position": position}
    if summary.tokens is not None and spot.sample is not None and position is not None:
        row, start = summary.tokens.ids[spot.sample].tolist(), max(0, position - _BEFORE)
        place["token_id"] = row[position]
        place["text"] = vocabulary.around(row[start : position + 1 + _AFTER], position - start)
    return place


def _worst_pass(change: Change, layer: int, passes: list[PassSummary]) -> _Spot:
    """For a signal that adds up: how far this rank moved, and the pass whose worst row moved most."""
    signal = change.signal
    totals = [each.signals[signal.name].totals[each.rows.index(layer)] for each in passes]
    counts = [each.signals[signal.name].counts for each in passes]
    moved = float(change.moved(finish(signal.merge, np.concatenate(totals).sum(), np.concatenate(counts).sum())))
    by_row = [change.moved(finish(signal.merge, total, count)) for total, count in zip(totals, counts, strict=True)]
    worst = max(range(len(passes)), key=lambda index: by_row[index].max())
    summary = passes[worst]
    if change.is_fall and signal.bad != "low":  # only the highest token is known
        return _Spot(moved, summary, int(by_row[worst].argmax()))
    sample, position = divmod(int(summary.signals[signal.name].places[summary.rows.index(layer)]), summary.time)
    return _Spot(moved, summary, sample, position)


def _worst_token(change: Change, layer: int, passes: list[PassSummary]) -> _Spot:
    # Where nothing is finite, a row's first token tells more than its second.
    names = ["first_norm", change.signal.name] if change.baseline is None else [change.signal.name]
    spots = []
    for name, summary in product(names, passes):
        tokens, index = summary.signals[name], summary.rows.index(layer)
        peak = tokens.peaks[index] if np.isfinite(tokens.peaks[index]) else np.inf
        sample, position = divmod(int(tokens.places[index]), summary.time)
        spots.append(_Spot(float(change.moved(peak)) if tokens.counts.any() else 0.0, summary, sample, position))
    return max(spots, key=lambda spot: spot.moved)


def _worst_loss(change: Change, passes: list[PassSummary], source: str | None = None) -> _Spot:
    """Return the row with the most unusual mean loss and its worst token, if `PositionLoss` has measured them."""
    sign, worst = -1 if change.is_fall else 1, _Spot(-math.inf, passes[0])
    for summary in passes:
        if summary.losses is not None and summary.tokens is not None and summary.tokens.targets is not None:
            losses, counted = summary.losses.cpu().double(), summary.tokens.targets.cpu() >= 0
            if source is not None:
                counted &= torch.as_tensor(summary.sources is not None and source_names(summary.sources) == source)
            losses = torch.where(counted, sign * losses.nan_to_num(math.inf), -math.inf)
            means = (torch.where(counted, losses, 0.0).sum(1) / counted.sum(1)).nan_to_num(-math.inf)
            row = int(means.argmax())
            if counted.any() and means[row] > worst.moved:
                worst = _Spot(float(means[row]), summary, row, int(losses[row].argmax()))
    return worst


def _saved(passes: list[PassSummary]) -> list[dict[str, Any]]:
    batches, room = [], _SAVED_TOKENS
    for summary in passes:
        if (tokens := summary.tokens) is not None and room > 0 and UNKNOWN_ID not in tokens.ids:
            rows = max(1, room // summary.time)
            room -= summary.size
            ids, mask = tokens.ids[:rows].tolist(), tokens.token_mask[:rows].int().tolist()
            batches.append({"epoch": summary.epoch, "batch_idx": summary.batch_idx, "ids": ids, "mask": mask})
            if tokens.targets is not None:
                batches[-1]["labels"] = tokens.targets[:rows].where(tokens.targets[:rows] >= 0, IGNORED).tolist()
            if summary.sources is not None:
                by_token = source_names(summary.sources)[:rows].tolist()
                batches[-1]["sources"] = [row[0] if len(set(row)) == 1 else row for row in by_token]
    return batches
