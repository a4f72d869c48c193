"""Turns a diagnosed anomaly into an `Alert`. Its summary says what moved, which way and for how long, and no more."""

import math
from dataclasses import replace

import numpy as np

from lightning_hstats.health.alerts.case import Case
from lightning_hstats.health.alerts.diagnosis import Diagnosis
from lightning_hstats.health.alerts.endings import Departure
from lightning_hstats.health.signals.builtin import OF_TOKENS, STATES, names
from lightning_hstats.records.alerts import Alert, Signals
from lightning_hstats.records.signals import in_words, source_of

# The first sentence says what to look into. It is reused once the alert has passed or was undone.
_ADVICE = {
    "data": "Read the batches at the onset, and filter or skip such data unless it is intended. "
    "If it did harm, resume from before the onset.",
    "rank": "Check that rank's device and its shard of the data. "
    "If the problem continues, resume on other hardware from before the onset.",
    "attention": "Bound the attention logits with QK-norm, a soft cap or QK-clip, or lower the learning rate. "
    "Then resume from before they grew.",
    "learning_rate": "Check the schedule, and lower the learning rate or lengthen the warm-up. "
    "Resume from before the onset.",
    "optimizer": "Check whether the optimizer state was reset or has gone stale. "
    "Resume from before the onset. A lower beta2 or update clipping can prevent it.",
    "weights": "Look for code that writes to these weights outside the optimizer, and for memory errors. "
    "Resume from before the onset.",
    "block": "Look for hooks or code that change this block's output or weights, and for a faulty device or kernel. "
    "If the problem continues, resume from before the onset.",
    "router": "Add or raise the load-balancing loss, and keep the router in float32. "
    "Resume from before the experts became idle.",
    "collapse": "Check the reward or the targets, and add an entropy bonus or a KL penalty, or lower the learning "
    "rate. Resume from before the entropy fell.",
    "resume": "Compare the code, the settings and the data with those from before the restart, "
    "and check that the whole checkpoint was loaded.",
    "forward": "Look there for an overflow, a division by zero, or the log or root of a negative number. "
    "Weights do not recover from a non-finite update, so resume from before it.",
    "backward": "Look there for an operation without a finite derivative, such as a root or a norm at zero, or a "
    "masked branch of `torch.where`; `torch.autograd.detect_anomaly` names it. Then resume from before the onset.",
    None: "Watch the next steps. If the problem continues, compare the signals around the onset, and resume from "
    "before it.",
}
_BROKEN_UPDATE_ADVICE = (
    "Check the optimizer's learning rate, epsilon and state, and the precision of the weights. "
    "Resume from before the onset."
)
_NON_FINITE_ADVICE = (
    "Look for an overflow or a division by zero at the onset. "
    "Weights do not recover from a non-finite update, so resume from before it."
)
# What a resume failed to restore.
_NOT_RESTORED = {
    "optimizer_state": "the optimizer state was not restored",
    "learning_rate": "the learning rate has changed",
    "data_position": "the data starts again from its first batches",
}
_HOW_TO_RESTORE = {
    "optimizer_state": "load the optimizer state",
    "learning_rate": "restore the scheduler, unless the new learning rate is intended",
    "data_position": "use a stateful dataloader or skip the batches already seen",
}


def alert_of(case: Case, diagnosis: Diagnosis) -> Alert:
    """Return the alert, without its place."""
    anomaly, signals = case.anomaly, case.signals
    lead = diagnosis.evidence[0]
    summary = " ".join(filter(None, [_what_moved(case), _what_it_looks_like(case, diagnosis)]))
    if lead.signal == "weight_norm" and lead.layer != anomaly.layer and anomaly.kind != "non_finite":
        # The weights tell the block more surely than the states, which may first move in a later one.
        after = lead.after or 0.0
        anomaly = replace(anomaly, signal=lead.signal, layer=lead.layer, value=after, baseline=lead.before)
    rates = case.rates(*Case(anomaly, signals).rate_signals()[0], last=anomaly.step).values
    return Alert(
        step=anomaly.step,
        raised_at=anomaly.raised_at,
        kind=anomaly.kind,
        signal=anomaly.signal,
        value=anomaly.value,
        baseline=anomaly.baseline,
        layer=_block(signals, anomaly.layer),
        call=_call(signals, anomaly.layer),
        source=source_of(lead.signal) or source_of(anomaly.signal),
        learning_rate=float(rates[-1]) if len(rates) else None,
        summary=summary,
        cause=diagnosis.cause,
        evidence=tuple(replace(each, layer=_block(signals, each.layer)) for each in diagnosis.evidence),
        advice=_advice(case, diagnosis.cause),
    )


def _block(signals: Signals, layer: int | None) -> int | None:
    return layer if layer is None or signals.layers is None else signals.layers[layer][0]


def _call(signals: Signals, layer: int | None) -> int | None:
    """Return which call of its block a layer is, in a model that loops."""
    if layer is None or signals.layers is None or not any(call for _, call in signals.layers):
        return None
    return signals.layers[layer][1]


def _advice(case: Case, cause: str | None) -> str:
    if case.anomaly.kind == "resume":
        return f"Resume again, and {'; '.join(_HOW_TO_RESTORE[each.signal] for each in case.anomaly.evidence)}."
    if case.anomaly.kind == "non_finite" and cause is None:
        return _NON_FINITE_ADVICE
    if cause == "optimizer" and case.anomaly.kind == "non_finite":
        return _BROKEN_UPDATE_ADVICE
    return _ADVICE[cause]


def _what_moved(case: Case) -> str:
    anomaly = case.anomaly
    if anomaly.kind == "resume":
        return f"After the resume, {', and '.join(_NOT_RESTORED[each.signal] for each in anomaly.evidence)}."
    signal = case.declaration(anomaly.signal)
    subject = f"The {in_words(signal.name, _block(case.signals, anomaly.layer), signal.label)}"
    if anomaly.kind == "non_finite":
        return f"{subject} was not finite at step {anomaly.step}."
    if anomaly.past_limit:
        return f"{subject} has {'fallen below' if signal.bad == 'low' else 'exceeded'} its limit of {signal.limit:,g}."
    rose = anomaly.value > (anomaly.baseline or 0)
    if anomaly.kind == "drift":
        if anomaly.raised_at == anomaly.step:
            return f"{subject} has {'risen' if rose else 'fallen'} since it was last measured."
        return f"{subject} has {'risen' if rose else 'fallen'} over {anomaly.raised_at - anomaly.step + 1:,} steps."
    return f"{subject} {'rose' if rose else 'fell'} at step {anomaly.step}{_for_how_long(case, rose)}."


def _for_how_long(case: Case, rose: bool) -> str:
    departure, values = Departure.of(case, case.own_evidence()), case.afterwards()
    steps = case.signals.steps[case.signals.steps > case.end]
    measured = [(int(step), float(value)) for step, value in zip(steps, values, strict=True) if not math.isnan(value)]
    if not measured:
        return ""
    away = [step for step, value in measured if departure.lies_away(value)]
    last_away = max(away, default=case.end)
    if last_away == measured[-1][0]:
        how = "still" if len(away) == len(measured) else "again"
        return f", and was {how} {'high' if rose else 'low'} at step {last_away}"
    return f", and was back to normal at step {min(step for step, _ in measured if step > last_away)}"


def _what_it_looks_like(case: Case, diagnosis: Diagnosis) -> str:
    """Say where it came from, as far as the evidence shows it; otherwise nothing."""
    anomaly, cause, lead = case.anomaly, diagnosis.cause, diagnosis.evidence[0]
    if anomaly.kind == "resume":
        return ""
    if cause == "resume":
        return "It began with the resume."
    if anomaly.kind == "non_finite" and (origin := _where_it_broke(case, diagnosis)):
        return origin
    if cause == "data" and (source := source_of(lead.signal)):
        return f"It looks like one source: the loss of “{source}” rose, and that of the others did not."
    if case.rank is not None:
        return f"It looks like one rank: rank {case.rank} moved, and the others did not."
    if cause == "learning_rate" and lead.before is not None:
        if lead.layer is not None:
            return f"The learning rate of block {_block(case.signals, lead.layer)} had risen before it."
        return "The learning rate, which acts on the whole model, had risen before it."
    if cause in ("learning_rate", "optimizer"):
        return "The updates of the whole model were large." if cause == "optimizer" else "The updates were large."
    if lead.signal == "weight_norm" and cause == "weights":
        return f"It looks like one block: the weights of block {_block(case.signals, lead.layer)} have changed."
    if cause == "weights" and lead.signal == "outer_weight_norm":
        return "Weights outside the blocks have changed."
    if cause == "collapse":
        return "On the probe, the model is much more confident than it is accurate."
    if cause == "data" and anomaly.lasts is False:
        return "It looks like one batch: the next step was normal."
    if cause == "data" and lead.signal in names(OF_TOKENS):
        return "The batches contain different tokens than before."
    if cause in ("weights", "block"):
        return f"It looks like one block: the change starts in block {_block(case.signals, anomaly.layer)}."
    if anomaly.layer and case.sudden and anomaly.signal in names(STATES) and _starts_in_its_block(case):
        return f"The change starts in block {_block(case.signals, anomaly.layer)}."
    return ""


def _where_it_broke(case: Case, diagnosis: Diagnosis) -> str:
    """Say where values stopped being finite, if the cause tells."""
    anomaly, cause, lead = case.anomaly, diagnosis.cause, diagnosis.evidence[0]
    block = f"block {_block(case.signals, anomaly.layer)}"
    if cause == "weights" and lead.after is None:
        which = "outside the blocks" if lead.layer is None else f"of block {_block(case.signals, lead.layer)}"
        return f"Weights {which} were not finite before the update."
    if cause == "optimizer" and lead.after is None:
        return "The weights and the gradients were finite, so it began in the update."
    if cause == "forward":
        place = {None: "the head or the loss", 0: f"{block} or before it"}.get(anomaly.layer, block)
        rank = "" if case.rank is None else f", on rank {case.rank} alone"
        return f"The weights were finite, so it began in the forward pass of {place}{rank}."
    if cause == "backward":
        places = {"head_grad_norm": " of the head or the loss", "embedding_grad_norm": " of the embedding"}
        place = places.get(anomaly.signal, "")
        if anomaly.layer is not None:
            # A head that is tied or frozen has no gradient of its own, so nothing shows that it began after that.
            is_last = anomaly.layer == case.signals.per_layer["block_grad_norm"].shape[1] - 1
            has_head = case.series("head_grad_norm", case.end, case.end).values.any()
            place = f" of {block}, the head or the loss" if is_last and not has_head else f" of {block}"
        return f"The forward pass was finite, so it began in the backward pass{place}."
    return ""


def _starts_in_its_block(case: Case) -> bool:
    """Whether the signal has moved less than half as far in each earlier layer."""
    layer = case.anomaly.layer or 0
    with np.errstate(all="ignore"):
        changes = np.abs(np.log(case.factor(case.anomaly.signal, case.end)))
    return len(changes) > layer and bool(np.nan_to_num(changes[:layer]).max() < changes[layer] / 2)
