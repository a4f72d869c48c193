"""Names the likely cause of an anomaly from the signals around it. A wrong cause is worse than none.

Each rule returns its evidence, or None if it does not hold.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lightning_hstats.health.alerts.case import LEVEL_STEPS, Case
from lightning_hstats.health.alerts.incidents import LARGE
from lightning_hstats.health.signals.builtin import LARGEST, OF_TOKENS, STATES, TYPICAL, names
from lightning_hstats.records.alerts import Evidence

_LEAD_STEPS = 12  # by which a cause may come before its effect shows
_MISDATED_STEPS = 4  # by which an onset may be off
_WEIGHTS_EVERY = 5  # steps between two norms of the weights

# The learning rate.
_MIN_RATE_JUMP = 2  # in one step; no schedule does that after its start
_WARM_UP_STEPS = 2  # a warm-up doubles the rate on its second step
_CLIMB_STEPS, _MIN_CLIMB = 100, 1.5  # a rate is climbing if it has grown by this factor within these steps,
_NEAR_PEAK = 0.9  # and is still about as high as it has ever been
_START_STEPS = 10  # in which too high a rate shows abruptly; later, its harm builds up
_UPDATE_STEPS = 8  # over which the size of the updates is taken
LARGE_UPDATE, _HUGE_UPDATE = 0.02, 0.04  # of a block's weights in one step; healthy runs stay near 0.01 or below

# The optimizer.
_MIN_UPDATE_JUMP = 2.5  # as the least lasting change of `update_ratio`
_LARGE_GRADIENT, _HARD_BATCH = 3, 1.25  # factors on the gradient norm and the loss that explain a large update

# Weights and blocks.
_MIN_WEIGHT_CHANGE = 0.03  # of a norm; less may be rounding, or a block that was not sampled
_UPDATE_SLACK = 2  # updates are estimated from a sample, so they may explain this many times their sum
_STATE_JUMP = 3  # of a norm in one step, which growing attention logits do not cause
_MIN_BLOCK_CHANGE = 0.3  # the logarithm of a factor on a block's typical norm that batches do not reach
_STANDS_OUT = 4  # times the change of the step before, and of the blocks before
_MIN_INPUT_CHANGE = 0.1  # the logarithm of a factor on the first block's signal, if the batch is to blame

# The batch's tokens.
_TOKEN_STEPS, _TOKEN_VALUES = 100, 8  # before the onset that they are compared with: at most, and at least
_ODD_SIGMAS, _USUAL_SIGMAS = 6, 3  # from which tokens are odd, and up to which they are ordinary
_MIN_TOKEN_CHANGE = 0.1  # of the usual value, where batches hardly differ
_SIGMAS_PER_DEVIATION = 1.48  # a standard deviation over the median absolute deviation, for normal noise

# Attention and experts.
_LARGE_LOGIT, _LARGE_LOGIT_GROWTH = 100, 3  # where QK-clip acts; pretrained models may start there, so it must grow
_HUGE_LOGIT, _HUGE_LOGIT_GROWTH = 1000, 1.5  # where training is known to degrade
_COLLAPSED_SHARE, _MIN_IDLE_GROWTH = 0.5, 0.25  # of a block's experts; a small probe leaves some idle anyway
_OF_ATTENTION, _OF_ROUTER = ("max_logit", "min_entropy"), ("max_load", "idle_experts")


class Diagnosis(NamedTuple):
    """A cause, or None, and what supports it. Its layers are columns of `Signals.per_layer`."""

    cause: str | None
    evidence: tuple[Evidence, ...]


def diagnose(case: Case) -> Diagnosis:
    """Return the first cause whose rule holds."""
    own = case.own_evidence()
    with np.errstate(all="ignore"):
        for cause, rule in _RULES:
            evidence = rule(case)
            if evidence is not None:
                if own.signal not in {each.signal for each in evidence}:
                    evidence.append(own)
                return Diagnosis(cause, tuple(evidence))
        if own.signal == "loss":
            return Diagnosis(None, (own,))
        return Diagnosis(None, (own, *case.at("loss", case.end)))


def _resume(case: Case) -> list[Evidence] | None:
    """The resume lost something, or a change began with it that new data does not explain."""
    anomaly = case.anomaly
    if anomaly.kind == "resume" or (anomaly.after_resume and _odd_tokens(case) is None):
        return list(anomaly.evidence)
    return None


def _one_source(case: Case) -> list[Evidence] | None:
    """The other sources ran on the same weights, and were as usual."""
    change = case.lone_source()
    return None if change is None or case.anomaly.kind == "non_finite" else [change]


def _one_rank(case: Case) -> list[Evidence] | None:
    """One odd batch also falls on one rank, but it passes, and it moves the first block too."""
    if case.anomaly.kind == "non_finite":  # so does one token that an operation cannot take
        return None
    if case.rank is not None and (case.anomaly.lasts or case.anomaly.layer) and _odd_tokens(case) is None:
        return []
    return None


def _rate_jump(case: Case) -> list[Evidence] | None:
    for name, layer in case.rate_signals():
        steps, rates = case.rates(name, layer, case.since - _LEAD_STEPS, case.end)
        counts = (steps[1:] > case.signals.steps[0] + _WARM_UP_STEPS) & (rates[:-1] > 0)
        factors = np.where(counts, rates[1:] / rates[:-1], 0)
        if factors.max(initial=0) >= _MIN_RATE_JUMP:
            at = int(factors.argmax())
            return [_rate_change(name, layer, rates[at], rates[at + 1]), *case.at("update_ratio", steps[at + 1])]
    return None


def _rate_surge(case: Case) -> list[Evidence] | None:
    """Within a few steps, the rate has multiplied to a new height, and faster than any linear warm-up does."""
    if case.anomaly.signal in _OF_ATTENTION:  # measured seldom, and its own rule says more
        return None
    for name, layer in case.rate_signals():
        steps, rates = case.rates(name, layer, last=case.end)
        is_recent = (steps >= max(case.since - LEVEL_STEPS, _WARM_UP_STEPS)) & (rates > 0)
        if not is_recent.any() or rates[-1] < max(
            _NEAR_PEAK * rates.max(), _MIN_CLIMB * rates[~is_recent].max(initial=0)
        ):
            continue
        slopes = rates[is_recent] / (steps[is_recent] + 1)
        if slopes[-1] >= _MIN_RATE_JUMP * slopes.min():
            before = rates[is_recent][slopes.argmin()]
            return [_rate_change(name, layer, before, rates[-1]), *case.at("update_ratio", steps[-1])]
    return None


def _rate_change(name: str, layer: int | None, before: float, after: float) -> Evidence:
    return Evidence(signal=name, layer=layer, before=float(before), after=float(after))


def _broken_weights(case: Case) -> list[Evidence] | None:
    """Weights were not finite before the step's update."""
    if case.anomaly.kind != "non_finite":
        return None
    if case.series("broken_outer_weights", case.end, case.end).values.any():
        return [Evidence(signal="outer_weight_norm")]
    _, layers = np.nonzero(case.series("broken_weights", case.end, case.end).values == 1)
    return [Evidence(signal="weight_norm", layer=int(layers[0]))] if len(layers) else None


def _broken_update(case: Case) -> list[Evidence] | None:
    """Finite weights and gradients have made an update that is not finite."""
    is_after_update = case.anomaly.signal in ("update_ratio", "weight_norm", "outer_weight_norm")
    return [] if is_after_update and _broke_on_finite_weights(case) else None


def _broken_forward(case: Case) -> list[Evidence] | None:
    return [] if case.anomaly.signal in ("loss", *names(STATES)) and _broke_on_finite_weights(case) else None


def _broken_backward(case: Case) -> list[Evidence] | None:
    """A gradient is named only if the states and the loss are finite, or are ignored."""
    has_broken_forward = any(map(case.is_broken, ("loss", *names(STATES))))
    is_gradient = case.anomaly.kind == "non_finite" and case.anomaly.signal.endswith("grad_norm")
    return [] if is_gradient and not has_broken_forward else None


def _broke_on_finite_weights(case: Case) -> bool:
    """`_broken_weights` has found none, so it is enough that they were looked at."""
    return case.anomaly.kind == "non_finite" and len(case.series("broken_weights", case.end, case.end).steps) > 0


def _collapsed_router(case: Case) -> list[Evidence] | None:
    idle = case.growth("idle_experts")
    collapsed = idle and (idle[0].after or 0) >= max(_COLLAPSED_SHARE, (idle[0].before or 0) + _MIN_IDLE_GROWTH)
    if collapsed or case.anomaly.signal in _OF_ROUTER:
        return [*case.growth("max_load"), *idle]
    return None


def _large_update(case: Case) -> list[Evidence] | None:
    """An update is far larger than usual, though its rate, its batch and its gradient were not."""
    if not case.sudden:
        return None
    for step in range(max(case.onset, case.end - LEVEL_STEPS) - _MISDATED_STEPS, case.end + 1):
        if (case.factor("grad_norm", step) > _LARGE_GRADIENT).any() or (case.factor("loss", step) > _HARD_BATCH).any():
            return None
        factors = case.factor("update_ratio", step) / np.fmax(case.factor("learning_rate", step), 1)
        if (factors > _MIN_UPDATE_JUMP).sum() > np.isfinite(factors).sum() / 2:
            return [*case.at("update_ratio", step), *case.at("grad_norm", step)]
    return None


def _changed_weights(case: Case) -> list[Evidence] | None:
    """A norm of weights has changed by more than all the updates since its last value add up to."""
    if not case.sudden and not case.anomaly.past_limit:
        return None
    if case.anomaly.signal in _OF_ATTENTION:  # it is the attention, unless the states have jumped too
        norms = case.series("norm", case.since - 1, case.end).values
        if not (norms[1:] > _STATE_JUMP * norms[:-1]).any():
            return None
    for name in ("weight_norm", "outer_weight_norm"):
        steps, norms = case.series(name, case.since - _LEAD_STEPS, case.end + _WEIGHTS_EVERY)
        changes = np.abs(norms[1:] / norms[:-1] - 1)
        for index in np.flatnonzero(steps[1:] >= case.since - _WEIGHTS_EVERY):
            updates = case.series("update_ratio", steps[index] + 1, steps[index + 1]).values
            explained = np.nanmax(updates, axis=1).sum() if len(updates) else 0.0
            if (changes[index] > max(_MIN_WEIGHT_CHANGE, _UPDATE_SLACK * explained)).any():
                return [case.evidence(name, norms[index], norms[index + 1], changes[index])]
    return None


def _collapsed_output(case: Case) -> list[Evidence] | None:
    if case.anomaly.signal != "output_entropy" or case.anomaly.kind == "non_finite":
        return None
    return [*case.decline("output_entropy"), *case.growth("probe_loss")]


def _odd_tokens(case: Case, sigmas: float = _ODD_SIGMAS) -> list[Evidence] | None:
    """A batch at the onset, or those from there on together, hold other tokens than the batches before."""
    if not case.sudden:
        return None
    for name in names(OF_TOKENS):
        earlier = case.series(name, case.onset - _TOKEN_STEPS, case.onset - 1).values
        later = case.series(name, case.onset).values
        if len(earlier) < _TOKEN_VALUES or not len(later):
            continue
        usual = np.median(earlier, axis=0)
        noise = _SIGMAS_PER_DEVIATION * np.median(np.abs(earlier - usual))
        # Each candidate, with how many batches it stands for.
        candidates = [(each, 1) for each in later[: min(case.end - case.onset, _MISDATED_STEPS) + 1]]
        candidates.append((np.median(later, axis=0), len(later)))
        for value, batches in candidates:
            if abs(value - usual)[0] > max(sigmas * noise / np.sqrt(batches), _MIN_TOKEN_CHANGE * usual[0]):
                return [case.evidence(name, usual, value), *case.at("loss", case.end)]
    return None


def _one_batch(case: Case) -> list[Evidence] | None:
    """The next step ran on nearly the same weights and was as usual, and no block stands out."""
    anomaly = case.anomaly
    if anomaly.lasts is not False or anomaly.signal not in ("loss", "grad_norm", *names(STATES)):
        return None
    if anomaly.signal in names(LARGEST) and not len(case.series("weight_norm", case.end).steps):
        return None  # a damaged embedding also shows only in the batches that hold its token
    if anomaly.layer and not abs(np.log(case.factor(anomaly.signal, case.end)[0])) > _MIN_INPUT_CHANGE:
        return None
    if anomaly.signal in names(TYPICAL) and _has_ordinary_tokens(case):
        return None  # it takes many odd tokens to move the typical state
    return case.at("loss", case.end)


def _has_ordinary_tokens(case: Case) -> bool:
    known = all(case.usual(name, case.onset) is not None for name in names(OF_TOKENS))
    return known and _odd_tokens(case, _USUAL_SIGMAS) is None


def _large_logits(case: Case) -> list[Evidence] | None:
    logits = case.growth("max_logit")
    if not logits:
        return None
    before, after = logits[0].before or 0, logits[0].after or 0
    large = after >= max(_LARGE_LOGIT, _LARGE_LOGIT_GROWTH * before)
    huge = after >= max(_HUGE_LOGIT, _HUGE_LOGIT_GROWTH * before)
    if large or huge or case.anomaly.signal in _OF_ATTENTION:
        return [*logits, *case.decline("min_entropy")]
    return None


def _one_block(case: Case) -> list[Evidence] | None:
    """A block's output changes at once, while its input and the step before were as usual."""
    anomaly, layer = case.anomaly, case.anomaly.layer
    if anomaly.kind in ("drift", "non_finite") or layer is None or anomaly.signal not in names(TYPICAL):
        return None
    before = np.abs(np.log(case.factor("norm", case.onset - 1)))
    if len(before) <= layer or not before[layer] < _MIN_BLOCK_CHANGE:
        return None
    if layer == 0 and (anomaly.lasts or not _has_ordinary_tokens(case)):
        return None  # its input is not measured
    now = np.abs(np.log(case.factor("norm", case.onset)))
    if len(now) <= layer:
        return None
    earlier_blocks = np.nan_to_num(now[:layer]).max(initial=0)
    return [] if now[layer] > max(_MIN_BLOCK_CHANGE, _STANDS_OUT * max(before[layer], earlier_blocks)) else None


def _weights_of_one_block(case: Case) -> list[Evidence] | None:
    """One block is to blame, and no later step can tell whether its weights are. They most often are."""
    cannot_tell = bool(case.anomaly.lasts) and not len(case.series("weight_norm", case.onset).steps)
    return _one_block(case) if cannot_tell else None


def _high_rate(case: Case) -> list[Evidence] | None:
    """A change has built up under updates that are huge, or large under a rate that has been climbing."""
    name, layer = case.rate_signals()[0]
    rates = case.rates(name, layer, last=case.end).values
    updates = case.series("update_ratio", last=case.end).values
    if not len(rates) or not len(updates):
        return None
    if case.sudden and case.anomaly.size > LARGE and len(rates) > _START_STEPS:
        return None
    climbing = rates[-1] >= max(_MIN_CLIMB * rates[-_CLIMB_STEPS:].min(), _NEAR_PEAK * rates.max())
    if np.median(np.nanmax(updates[-_UPDATE_STEPS:], axis=1)) < (LARGE_UPDATE if climbing else _HUGE_UPDATE):
        return None
    changes = (
        _rate_change(name, layer, rates[-_CLIMB_STEPS:][0], rates[-1]),
        case.evidence("update_ratio", updates[-_CLIMB_STEPS:][0], updates[-1]),
    )
    # Where it was high from the start, its level is the evidence and not its change.
    return [each if (each.after or 0) > (each.before or 0) else replace(each, before=None) for each in changes]


# What happened on one step is surer evidence than what has built up.
_RULES: tuple[tuple[str, Callable[[Case], list[Evidence] | None]], ...] = (
    ("resume", _resume),
    ("data", _one_source),
    ("rank", _one_rank),
    ("learning_rate", _rate_jump),
    ("weights", _broken_weights),
    ("router", _collapsed_router),
    ("optimizer", _large_update),
    ("weights", _changed_weights),
    ("collapse", _collapsed_output),
    ("data", _odd_tokens),
    ("learning_rate", _rate_surge),
    ("data", _one_batch),
    ("attention", _large_logits),
    ("weights", _weights_of_one_block),
    ("block", _one_block),
    ("learning_rate", _high_rate),
    ("forward", _broken_forward),
    ("backward", _broken_backward),
    ("optimizer", _broken_update),
)
