"""Where an incident came from: its rank, batch and token, and what it looks like."""

import math
import socket
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np
import torch

from lightning_hstats.health.alerts.incidents import Finding
from lightning_hstats.health.signals.collector import PassSummary, StepSummary
from lightning_hstats.health.signals.window import finish
from lightning_hstats.model.discovery.vocabulary import Vocabulary
from lightning_hstats.records.signals import Signal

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


def find(finding: Finding, signal: Signal, step: StepSummary, rank: int, vocabulary: Vocabulary) -> Culprit | None:
    """Return this rank's candidate, or None if it ran no pass that could be to blame."""
    layer = finding.layer
    passes = [summary for summary in step.passes if layer is None or layer in summary.rows]
    if not passes:
        return None
    of_tokens = signal.name in passes[0].signals
    if layer is not None and of_tokens:
        moved, summary, sample, position = _worst_state(finding, signal, layer, passes)
    else:
        summary, sample, position = _worst_loss(finding, passes)
        # A rank's term of a sum says nothing by itself.
        own = step.values.get(signal.name, math.nan) if signal.merge in ("mean", "max", "min") else finding.value
        moved = float(_moved(finding, signal, np.ravel(own)[(layer or 0) if np.ndim(own) else 0]))
    place: dict[str, Any] = {"host": socket.gethostname(), "epoch": summary.epoch, "batch_idx": summary.batch_idx}
    place |= {"sample": sample, "position": position}
    if summary.ids is not None and sample is not None and position is not None:
        row = summary.ids[sample].tolist()
        start = max(0, position - _BEFORE)
        place |= {
            "token_id": row[position],
            "text": vocabulary.around(row[start : position + 1 + _AFTER], position - start),
        }
    in_batch = of_tokens or signal.name == "loss" or signal.name.endswith("grad_norm")
    batches = _saved([summary, *(other for other in passes if other is not summary)]) if in_batch else []
    shared = not of_tokens and signal.merge not in ("mean", "max", "min")
    return Culprit(rank, moved, place, batches, in_batch=in_batch, shared=shared)


def _moved(finding: Finding, signal: Signal, values: Any) -> Any:
    """Return how far values lie from the baseline, in the direction of the finding. NaN is "not measured"."""
    if finding.kind == "non_finite" or finding.baseline is None:
        return np.where(values == np.inf, np.inf, 0.0)
    change = signal.scaled(values) - signal.scaled(np.array(finding.baseline))
    return np.fmax(change if finding.value >= finding.baseline else -change, 0.0)


def _worst_state(
    finding: Finding, signal: Signal, layer: int, passes: list[PassSummary]
) -> tuple[float, PassSummary, int | None, int | None]:
    """Return how far this rank moved, and the pass, row and column of its worst token."""
    if signal.merge not in ("max", "min") and finding.kind != "non_finite":
        parts = [(p.signals[signal.name].totals[p.rows.index(layer)], p.signals[signal.name].counts) for p in passes]
        totals = (np.concatenate(each).sum() for each in zip(*parts, strict=True))
        moved = float(_moved(finding, signal, finish(signal.merge, *totals)))
        by_row = [_moved(finding, signal, finish(signal.merge, *part)) for part in parts]
        summary, rows = max(zip(passes, by_row, strict=True), key=lambda pair: pair[1].max())
        if finding.value < (finding.baseline or 0) and signal.bad != "low":  # only the highest token is known
            return moved, summary, int(rows.argmax()), None
        return (
            moved,
            summary,
            *divmod(int(summary.signals[signal.name].places[summary.rows.index(layer)]), summary.time),
        )
    # Where nothing is finite, a row's first token tells more than its second.
    names = ["first_norm", signal.name] if finding.kind == "non_finite" else [signal.name]
    options = []
    for name, summary in product(names, passes):
        tokens, index = summary.signals[name], summary.rows.index(layer)
        peak = tokens.peaks[index] if np.isfinite(tokens.peaks[index]) else np.inf
        score = float(_moved(finding, signal, peak)) if tokens.counts.any() else 0.0
        options.append((score, summary, *divmod(int(tokens.places[index]), summary.time)))
    return max(options, key=lambda option: option[0])


def _worst_loss(finding: Finding, passes: list[PassSummary]) -> tuple[PassSummary, int | None, int | None]:
    """Return the row with the most unusual mean loss and its worst token, if `PositionLoss` has measured them."""
    sign = -1 if finding.value < (finding.baseline or 0) else 1
    best: tuple[float, PassSummary, int | None, int | None] = (-math.inf, passes[0], None, None)
    for summary in passes:
        if summary.losses is not None:
            losses, counted = summary.losses[0].cpu().double(), summary.losses[1].cpu() >= 0
            losses = torch.where(counted, sign * losses.nan_to_num(math.inf), -math.inf)
            means = (torch.where(counted, losses, 0.0).sum(1) / counted.sum(1)).nan_to_num(-math.inf)
            row = int(means.argmax())
            if counted.any() and means[row] > best[0]:
                best = (float(means[row]), summary, row, int(losses[row].argmax()))
    return best[1:]


def _saved(passes: list[PassSummary]) -> list[dict[str, Any]]:
    batches, room = [], _SAVED_TOKENS
    for summary in passes:
        if summary.ids is not None and summary.token_mask is not None and room > 0:
            rows = max(1, room // summary.time)
            room -= summary.size
            ids, mask = summary.ids[:rows].tolist(), summary.token_mask[:rows].int().tolist()
            batches.append({"epoch": summary.epoch, "batch_idx": summary.batch_idx, "ids": ids, "mask": mask})
    return batches
