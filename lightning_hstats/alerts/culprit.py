"""Where an incident came from: its rank, batch and token, and what it looks like."""

import math
import socket
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from lightning_hstats.alerts import features
from lightning_hstats.alerts.judge import Finding
from lightning_hstats.alerts.readings import LARGEST, TYPICAL, PassReading, StepReading, typical
from lightning_hstats.distributed import Ranks
from lightning_hstats.model.vocabulary import Vocabulary

_BEFORE, _AFTER = 16, 8  # tokens of text around the culprit
_SAVED_TOKENS = 2**17  # of one step


@dataclass
class Evidence:
    """What one rank saw at the onset."""

    rank: int
    moved: float = 0.0  # away from the baseline, on the judge's scale
    place: dict[str, Any] = field(default_factory=dict)  # fields of `Alert`
    batches: list[dict[str, Any]] = field(default_factory=list)
    alone: bool = False  # there are other ranks, and none of them moved


def gather(finding: Finding, step: StepReading | None, ranks: Ranks, vocabulary: Vocabulary) -> Evidence | None:
    """The evidence of the rank that moved most. Every rank must call it."""
    try:
        own = own_evidence(finding, step, ranks.rank, vocabulary)
    except Exception:  # the others are waiting, and an alert without a place is still an alert
        own = None
    worst = ranks.elect(own, own.moved if own else 0.0)
    if worst is not None and ranks.size > 1:
        moved = own.moved if own and own.rank != worst.rank else None
        second = ranks.elect(moved, moved or 0.0)
        worst.alone = second is not None and second < worst.moved / 3
    return worst


def own_evidence(finding: Finding, step: StepReading | None, rank: int, vocabulary: Vocabulary) -> Evidence | None:
    """None if this rank no longer holds the step, or counts no tokens."""
    layer = finding.layer
    passes = [reading for reading in (step.passes if step else ()) if layer is None or layer < len(reading.order)]
    if step is None or not passes:
        return None
    if layer is None:
        reading, sample, position = _worst_loss(finding, passes)
        own_loss = np.array(step.scalars.get("loss", math.nan) if finding.signal == "loss" else finding.value)
        moved = float(_moved(finding, np.where(np.isfinite(own_loss), own_loss, np.inf)))
    else:
        moved, reading, sample, position = _worst_state(finding, layer, passes)
    place: dict[str, Any] = {"host": socket.gethostname(), "epoch": reading.epoch, "batch_idx": reading.batch_idx}
    place |= {"sample": sample, "position": position}
    if reading.ids is not None and sample is not None and position is not None:
        row = reading.ids[sample].tolist()
        around = row[max(0, position - _BEFORE) : position], [row[position]], row[position + 1 :][:_AFTER]
        place |= {"token_id": row[position], "text": tuple(map(vocabulary.decode, around))}
    return Evidence(rank, moved, place, _saved([reading, *(other for other in passes if other is not reading)]))


def _moved(finding: Finding, values: Any) -> Any:
    """How far values lie from the baseline, in the direction of the finding. NaN is "not measured"."""
    if finding.kind == "non_finite" or finding.baseline is None:
        return np.where(np.isinf(values), np.inf, 0.0)
    change = features.scaled(finding.signal, values) - features.scaled(finding.signal, np.array(finding.baseline))
    return np.fmax(change if finding.value >= finding.baseline else -change, 0.0)


def _worst_state(
    finding: Finding, layer: int, passes: list[PassReading]
) -> tuple[float, PassReading, int | None, int | None]:
    signal = finding.signal
    if signal in TYPICAL and finding.kind != "non_finite":
        index = TYPICAL.index(signal)
        sums, counts = [p.log_sums[index, layer] for p in passes], [p.counts[index] for p in passes]
        moved = _moved(finding, typical(np.concatenate(sums).sum(), np.concatenate(counts).sum()))
        by_row = [_moved(finding, typical(*pair)) for pair in zip(sums, counts, strict=True)]
        reading, rows = max(zip(passes, by_row, strict=True), key=lambda pair: pair[1].max())
        if finding.value < (finding.baseline or 0):  # no token stands out in a drop
            return float(moved), reading, int(rows.argmax()), None
        return float(moved), reading, *divmod(int(reading.places[index, layer]), reading.time)
    # Where nothing is finite, a row's first token tells more than its second.
    kinds = [2, 0] if finding.kind == "non_finite" else [LARGEST.index(signal)]
    options = [(np.fmin(p.peaks[kind, layer], np.inf), kind, p) for kind in kinds for p in passes]
    peak, kind, reading = max(options, key=lambda option: option[0])
    return float(_moved(finding, peak)), reading, *divmod(int(reading.places[kind, layer]), reading.time)


def _worst_loss(finding: Finding, passes: list[PassReading]) -> tuple[PassReading, int | None, int | None]:
    """The row with the most unusual mean loss, and its token with the highest, if `PositionLoss` has measured them."""
    sign = -1 if finding.value < (finding.baseline or 0) else 1
    best: tuple[float, PassReading, int | None, int | None] = (-math.inf, passes[0], None, None)
    for reading in passes:
        if reading.losses is not None:
            losses, counted = reading.losses[0].double().cpu(), reading.losses[1].cpu() >= 0
            losses = torch.where(counted, sign * losses.nan_to_num(math.inf), -math.inf)
            means = (torch.where(counted, losses, 0.0).sum(1) / counted.sum(1)).nan_to_num(-math.inf)
            row = int(means.argmax())
            if counted.any() and means[row] > best[0]:
                best = (float(means[row]), reading, row, int(losses[row].argmax()))
    return best[1:]


def _saved(passes: list[PassReading]) -> list[dict[str, Any]]:
    batches, room = [], _SAVED_TOKENS
    for reading in passes:
        if reading.ids is not None and reading.real is not None and room > 0:
            rows = max(1, room // reading.time)
            room -= reading.size
            ids, mask = reading.ids[:rows].tolist(), reading.real[:rows].int().tolist()
            batches.append({"epoch": reading.epoch, "batch_idx": reading.batch_idx, "ids": ids, "mask": mask})
    return batches


def summary(finding: Finding, evidence: Evidence | None, rate_change: float) -> str:
    """One sentence. ``rate_change`` is the factor by which the learning rate has just risen."""
    layer = finding.layer
    if evidence is not None and evidence.alone:
        return f"It looks like one rank: rank {evidence.rank} moved, and the others did not."
    if finding.kind == "drift":
        return "It looks like the whole model diverging: the change has built up over many steps."
    if rate_change >= 2:
        return f"It looks like the whole model diverging: the learning rate has just risen {rate_change:.3g}-fold."
    if finding.lasts is False:
        return "It looks like one batch: the next step was as usual."
    if layer:
        return f"It looks like one block: the change starts in block {layer}, and the blocks before it are as usual."
    if finding.lasts is None:
        return "It looks like one batch so far: the step after it is not in yet."
    start = "no single block stands out" if layer is None else "it starts in the first block or before it"
    return f"It looks like the whole model diverging: the change lasts, and {start}."
