"""Turns a finding into an `Alert`, with its likely cause, a summary and advice."""

import math
from dataclasses import replace

import numpy as np

from lightning_hstats.health.alerts.diagnosis import diagnose
from lightning_hstats.health.alerts.incidents import Finding
from lightning_hstats.records.alerts import Alert, Signals

_ADVICE = {
    "data": "Read the saved batch, and filter or skip data like it. If the next steps were as usual, nothing is lost.",
    "rank": "Check that rank's device and its share of the data. "
    "If it goes on, resume on other hardware from a checkpoint before the onset.",
    "attention": "Bound the attention logits with QK-norm, a soft cap or QK-clip, or lower the learning rate. "
    "Then resume from a checkpoint before they grew.",
    "learning_rate": "Check the schedule, and resume from a checkpoint before the onset with a lower rate "
    "or a longer warm-up.",
    "optimizer": "Check whether the optimizer's state was reset or has gone stale. "
    "Resume from a checkpoint before the onset; a lower beta2 or update clipping keeps it from recurring.",
    "weights": "Look for code that writes to these weights outside the optimizer, and for memory errors. "
    "Resume from a checkpoint before the onset.",
    "router": "Add or raise the load-balancing loss, and keep the router in float32. "
    "Resume from a checkpoint before the experts fell idle.",
    "resume": "Compare the code, the settings and the data with those from before the restart, "
    "and check that the whole checkpoint was loaded.",
    None: "Watch the next steps. If it lasts, resume from a checkpoint before the onset and skip these batches.",
}
# What a resume failed to restore: the summary's words, and the advice.
_NOT_RESTORED = {
    "optimizer_state": ("the optimizer's state was not restored", "load the optimizer's state"),
    "learning_rate": ("the learning rate is not where it was", "restore the scheduler, unless the new rate is meant"),
    "data_position": (
        "the data starts again from its first batches",
        "use a stateful dataloader or skip the batches already seen",
    ),
}


def alert_of(finding: Finding, around: Signals, rank: int | None = None) -> Alert:
    """Return the alert, without its place. ``rank`` is given if that rank moved and the others did not."""
    cause, evidence = diagnose(finding, around, alone=rank is not None)
    layer = finding.layer
    if (
        cause == "weights"
        and (lead := evidence[0]).signal == "weight_norm"
        and lead.layer != layer
        and finding.kind != "non_finite"
    ):
        # The weights tell the block more surely than the states, which may first move in a later one.
        layer = lead.layer
        finding = replace(finding, signal=lead.signal, layer=layer, value=lead.after or 0.0, baseline=lead.before)
    rates = around.per_step.get("learning_rate", np.zeros(0))[: np.searchsorted(around.steps, finding.step) + 1]
    block, call = _label(around, layer)
    advice = _ADVICE[cause]
    if finding.kind == "resume":
        advice = f"Resume again, and {'; '.join(_NOT_RESTORED[each.signal][1] for each in finding.evidence)}."
    return Alert(
        **{name: getattr(finding, name) for name in ("step", "kind", "signal", "value", "baseline", "raised_at")},
        layer=block,
        call=call,
        learning_rate=float(rates[-1]) if len(rates) and math.isfinite(rates[-1]) else None,
        summary=_summary(finding, cause, block, rank),
        cause=cause,
        evidence=tuple(replace(each, layer=_label(around, each.layer)[0]) for each in evidence),
        advice=advice,
    )


def _label(signals: Signals, layer: int | None) -> tuple[int | None, int | None]:
    """Return a column's block and, in a model that loops, its call."""
    if layer is None or signals.layers is None:
        return layer, None
    block, call = signals.layers[layer]
    return block, call if any(each for _, each in signals.layers) else None


def _summary(finding: Finding, cause: str | None, block: int | None, rank: int | None) -> str:
    if finding.kind == "resume":
        return f"After the resume, {', and '.join(_NOT_RESTORED[each.signal][0] for each in finding.evidence)}."
    if cause == "resume":
        return "It looks like the resume: the run does not go on where it left off."
    if rank is not None:
        return f"It looks like one rank: rank {rank} moved, and the others did not."
    if finding.past_limit:
        return f"It has passed its limit{'' if block is None else f', furthest in block {block}'}."
    if finding.kind == "drift":
        return "It looks like the whole model diverging: the change has built up over many steps."
    if cause in ("learning_rate", "optimizer"):
        return "It looks like the whole model diverging: its updates have grown large."
    if cause == "weights" and block is not None:
        return f"It looks like one block: the change starts in block {block}."
    if finding.lasts is False:
        return "It looks like one batch: the next step was as usual."
    if block and finding.signal in ("norm", "jump", "norm_max", "jump_max", "first_norm"):
        return f"It looks like one block: the change starts in block {block}, and the blocks before it are as usual."
    if finding.lasts is None:
        return "It looks like one batch so far: the step after it is not in yet."
    start = "it starts in the first block or before it" if block == 0 else "no single block stands out"
    return f"It looks like the whole model diverging: the change lasts, and {start}."
