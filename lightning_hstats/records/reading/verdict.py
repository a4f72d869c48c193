"""The state of a run, as a level and a few sentences that each begin with the outcome."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from lightning_hstats.figures.style import counted, number, visible
from lightning_hstats.records.alerts import ARMED_AT, Alert, kind_in_words
from lightning_hstats.records.findings import what_failed
from lightning_hstats.records.reading.facts import ALL_RULES, RunFacts, facts_of
from lightning_hstats.records.reading.loss_level import LossLevel, loss_level
from lightning_hstats.records.reading.non_finite import LOSS
from lightning_hstats.records.reading.outcomes import Outcomes
from lightning_hstats.records.reading.runs import History
from lightning_hstats.records.signals import in_words

_SETTLED = ("passed", "undone", "data")  # the endings of an alert after which a run is sound
_DATA_RESTART = "data_position"  # an alert names this signal only if the resume has lost nothing else
_NAMED_FINDINGS = 2  # of one severity, with their sentences; the others are only listed
_NAMED_SETS = 2  # of validation, likewise
_ROUNDED_FACTOR = 1.5  # from which one decimal is enough
_PATTERNS: dict[str | None, str] = {
    "overfitting": " It looks like overfitting: it fell at first, and the training loss has kept falling.",
    "forgetting": " It looks like forgetting: it never improved, while a harder validation set did.",
}


class Rank(IntEnum):
    """What a sentence of a verdict is about, most harmful first. Runs are sorted by their first."""

    NOT_FINITE = 0
    DIVERGED = 1
    NON_FINITE_ALERT = 2  # that has not settled, though the latest values are finite
    GAVE_UP = 3
    FAILED = 4
    UNSTABLE = 5
    ERROR = 6
    SILENT = 7  # the first that is amber
    VALIDATION = 8
    WARNING = 9
    RECOVERED = 10
    UNSURE = 11
    FINE = 12  # green


_SEVERITIES = {"error": Rank.ERROR, "warning": Rank.WARNING}


class Sentence(NamedTuple):
    rank: Rank
    text: str
    brief: str = ""  # in a few words; a sentence that adds to the one before has none


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """The state of a run. Only "good" means that its steps were checked and were healthy."""

    level: str  # "bad", "unsure" or "good"
    status: str  # as in the report's JSON: "alerts", "healthy", "warming_up", "incomplete" or "unwatched"
    brief: str  # the worst problem, in a few words
    text: str
    above_findings: str  # for a place that lists the findings and checks: `text` with only a count of the findings
    has_problem: bool  # unlike a run that is amber only because it was not checked in full
    order: tuple[float, ...]  # sorts the worst run first
    judged: str  # which steps were checked, in words
    non_finite_since: int | None  # the step from which the training loss has stayed non-finite
    silent: bool


def judge(history: History) -> Verdict:
    """Give the verdict on a run, or on a branch that it abandoned."""
    return verdict_of(facts_of(history))


def verdict_of(facts: RunFacts) -> Verdict:
    """Put a run's facts into a verdict."""
    loss = _loss_level(facts)
    others = [
        *_about_values(facts),
        *_about_the_end(facts),
        *_about_alerts(facts),
        *_about_the_loss(facts, loss),
        *_about_recovery(facts.outcomes),
        *_about_validation(facts),
        *_doubts(facts),
    ]
    sentences = _ranked([*others, *_about_findings(facts)])
    remarks, checks = list(_remarks(facts)), facts.outcomes.checks.passed
    passed = [f"{counted(len(checks), 'check')} passed."] if checks else []
    counts = _ranked([*others, *_count_findings(facts)])
    rank = sentences[0].rank
    return Verdict(
        level=_level(rank),
        status=_status(facts, rank),
        brief=visible(sentences[0].brief),
        text=visible(" ".join([*(each.text for each in sentences), *remarks, *passed])),
        above_findings=visible(" ".join([*(each.text for each in counts), *remarks])),
        has_problem=rank < Rank.UNSURE,
        order=(rank, *(-measure for measure in _harm(facts, loss))),
        judged=facts.steps.describe_judged(),
        non_finite_since=facts.steps.non_finite.ongoing(facts.outcomes.recovery_events).get(LOSS),
        silent=facts.silent,
    )


def _ranked(sentences: list[Sentence]) -> list[Sentence]:
    return sorted(sentences, key=lambda sentence: sentence.rank) or [Sentence(Rank.FINE, "No alerts.", "No alerts")]


def _loss_level(facts: RunFacts) -> LossLevel | None:
    """The losses from before a change of data cannot be compared with the latest."""
    first = max((alert.step for alert in facts.alerts if alert.ended == "data"), default=0)
    return loss_level(facts.steps.kept_losses(first, facts.outcomes.recovery_events))


def _harm(facts: RunFacts, loss: LossLevel | None) -> tuple[float, float, float]:
    """Among runs of one rank: how far the loss has risen, where it ends, and the size of the worst alert."""
    size = _size(max(facts.alerts, key=severity)) if facts.alerts else 0.0
    if loss is None or not (facts.alerts or loss.has_diverged(is_unstable=False)):  # live runs must not swap places
        return 0.0, 0.0, size
    return (loss.latest - loss.lowest if loss.has_risen else 0.0), loss.latest, size


def severity(alert: Alert) -> tuple[int, float, int]:
    """Rank an alert. Of those that last, the first is worst, since the problem began there; of others, the largest."""
    if alert.ended == "lasted" and not has_settled(alert):
        return 2, 0.0, -alert.step
    return (0 if has_settled(alert) else 1), _size(alert), -alert.step


def has_settled(alert: Alert) -> bool:
    """Whether an alert has passed, was undone or was a change of data, as a restart of the data is too."""
    return alert.ended in _SETTLED or alert.signal == _DATA_RESTART


def _size(alert: Alert) -> float:
    """Return the logarithm of the factor by which an alert's signal moved."""
    if alert.kind == "non_finite":
        return math.inf
    if not alert.value or not alert.baseline:
        return 0.0
    factor = abs(alert.value / alert.baseline)
    return abs(math.log(factor)) if 0 < factor < math.inf else 0.0


def _level(rank: Rank) -> str:
    if rank < Rank.SILENT:
        return "bad"
    return "good" if rank == Rank.FINE else "unsure"


def _status(facts: RunFacts, rank: Rank) -> str:
    if facts.alerts or any(finding.severity == "error" for finding in facts.outcomes.findings):
        return "alerts"
    if any(each.is_worse for each in facts.validation.values()):
        return "alerts"
    if facts.unreadable:
        return "incomplete"
    if not facts.steps.judged().size:
        return "unwatched"
    if rank <= Rank.SILENT or facts.missed or facts.steps.non_finite.first is not None:
        return "incomplete"
    return "healthy" if facts.steps.judged(ALL_RULES).size else "warming_up"


def _about_values(facts: RunFacts) -> Iterator[Sentence]:
    ongoing, first = facts.steps.non_finite.ongoing(facts.outcomes.recovery_events), facts.steps.non_finite.first
    if ongoing:
        brief = f"Not finite since step {min(ongoing.values()):,}"
        yield Sentence(Rank.NOT_FINITE, f"{brief}: the {' and the '.join(ongoing)}.", brief)
    elif first is not None and not any(alert.kind == "non_finite" for alert in facts.alerts):
        text = f"Finite again: values were not finite by step {first:,}."
        yield Sentence(Rank.RECOVERED, text, "Recovered from NaN or inf")


def _about_the_end(facts: RunFacts) -> Iterator[Sentence]:
    end = facts.end
    if end is not None and end.status == "failed":
        brief = f"Failed with {end.error or 'an exception'}"
        yield Sentence(Rank.FAILED, f"{brief} after step {end.step:,}.", brief)
    if facts.silent:
        brief = f"Silent since step {facts.last_step:,}"
        yield Sentence(Rank.SILENT, f"{brief}: it has stopped logging, and may have been killed.", brief)
    if facts.earlier_failures:
        last, count = facts.earlier_failures[-1], len(facts.earlier_failures)
        times = "" if count == 1 else f" {count:,} times, last"
        failure = f"{times} with {last.error or 'an exception'} after step {last.step:,}"
        yield Sentence(Rank.RECOVERED, f"Resumed after it failed{failure}.", "Resumed after a failure")


def _about_alerts(facts: RunFacts) -> Iterator[Sentence]:
    if not facts.alerts:
        return
    worst = max(facts.alerts, key=severity)
    event = f"{kind_in_words(worst).capitalize()} at step {worst.step:,}"
    if worst.signal == _DATA_RESTART:
        brief = outcome = f"Data restarted at step {worst.step:,}"
    elif worst.ended == "passed":
        brief = f"{event}, recovered"
        outcome = brief if worst.ended_after is None else f"{brief} after {counted(worst.ended_after, 'step')}"
    elif worst.ended == "undone":
        brief, outcome = f"{event}, undone", f"{event} was undone"
    elif worst.ended == "data":
        brief = outcome = f"Data changed at step {worst.step:,}"
    elif worst.ended == "lasted" and worst.kind == "non_finite":
        brief = outcome = event
    elif worst.ended == "lasted":
        brief = outcome = f"Unstable since step {worst.step:,}"
    else:
        brief, outcome = event, f"{event}, with no recovery so far"
    text = f"{outcome}: {_what_moved(worst, facts.outcomes.labels)}."
    if len(facts.alerts) > 1:
        text += f" It is the worst of {len(facts.alerts):,} alerts."
    not_finite = any(alert.kind == "non_finite" and not has_settled(alert) for alert in facts.alerts)
    if has_settled(worst):
        yield Sentence(Rank.RECOVERED, text, brief)
    else:
        yield Sentence(Rank.NON_FINITE_ALERT if not_finite else Rank.UNSTABLE, text, brief)


def _what_moved(alert: Alert, labels: dict[str, str]) -> str:
    subject = f"the {in_words(alert.signal, alert.layer, labels.get(alert.signal, ''))}"
    if alert.kind == "non_finite":
        return f"{subject} was not finite"
    if alert.kind == "resume":
        return f"{subject} was not restored"
    if alert.value is None or alert.baseline is None:
        return f"{subject} had a {alert.kind}"
    moved = "rose" if alert.value > alert.baseline else "fell"
    return f"{subject} {moved} from {number(alert.baseline)} to {number(alert.value)}"


def _about_the_loss(facts: RunFacts, loss: LossLevel | None) -> Iterator[Sentence]:
    """An alert names the first signal that moved. The loss shows how much harm was done."""
    if loss is None or LOSS in facts.steps.non_finite.ongoing(facts.outcomes.recovery_events):
        return
    is_unstable = not all(map(has_settled, facts.alerts))
    change = f"recent median loss is {number(loss.latest)}, up from {number(loss.lowest)}"
    if loss.has_diverged(is_unstable=is_unstable):
        yield Sentence(Rank.DIVERGED, f"Diverged: the {change}.", "Loss diverged")
    elif facts.alerts and loss.has_risen:
        yield Sentence(Rank.UNSTABLE if is_unstable else Rank.RECOVERED, f"The {change}.")


def _about_recovery(outcomes: Outcomes) -> Iterator[Sentence]:
    rewinds, event = outcomes.rewinds, outcomes.gave_up
    stops = [each for each in outcomes.recovery_events if each.stop_reason is not None]
    if event is not None:
        action = f"restored step {event.to_step:,} and stopped" if event.restored else "stopped"
        brief = f"Recovery gave up at step {event.step:,}"
        yield Sentence(Rank.GAVE_UP, f"{brief}: it {action} the run, since {event.stop_reason}.", brief)
    elif stops:
        brief = "Resumed after recovery gave up"
        yield Sentence(Rank.RECOVERED, f"{brief} at step {stops[-1].step:,}.", brief)
    if rewinds:
        last = rewinds[-1]
        times = "" if len(rewinds) == 1 else f" {len(rewinds):,} times, last"
        rate = "" if last.lr_factor == 1 else f", with the learning rate × {last.lr_factor:.3g}"
        if last.max_lr is not None:
            rate += f", at a learning rate of at most {last.max_lr:.3g}"
        text = f"Rewound{times} at step {last.step:,} to step {last.to_step:,}{rate}."
        yield Sentence(Rank.RECOVERED, text, f"Rewound at step {last.step:,}")


def _about_validation(facts: RunFacts) -> Iterator[Sentence]:
    worse = [(split, each) for split, each in facts.validation.items() if each.is_worse]
    worse.sort(key=lambda pair: pair[1].best_loss / pair[1].loss)
    for split, each in worse[:_NAMED_SETS]:
        text = f"Validation got worse: the {split} loss was best at step {each.best_step:,}"
        if each.best_loss > 0:
            factor = each.loss / each.best_loss
            text += f", and is now {factor:,.{1 if factor >= _ROUNDED_FACTOR else 2}f} times that"
        text += f" ({number(each.best_loss)} to {number(each.loss)}).{_PATTERNS.get(each.pattern, '')}"
        if each.checkpoint is None:
            text += " No checkpoint from near its best step was found."
        else:
            text += f" The best checkpoint is {each.checkpoint}, of step {each.checkpoint_step:,}."
        brief = f"{(each.pattern or 'validation worse').capitalize()} since step {each.best_step:,}"
        yield Sentence(Rank.VALIDATION, text, brief)
    if others := [split for split, _ in worse[_NAMED_SETS:]]:
        yield Sentence(Rank.VALIDATION, f"Also worse: {', '.join(others)}.")


def _about_findings(facts: RunFacts) -> Iterator[Sentence]:
    for name, rank in _SEVERITIES.items():
        findings = [finding for finding in facts.outcomes.findings if finding.severity == name]
        for finding in findings[:_NAMED_FINDINGS]:
            text = f"{name.capitalize()} ({finding.check}): {finding.summary}".rstrip(":. ") + "."
            yield Sentence(rank, text, what_failed(finding.check))
        others = [finding.check for finding in findings[_NAMED_FINDINGS:]]
        if others:
            yield Sentence(rank, f"{counted(len(others), f'more {name}')}: {', '.join(others)}.")


def _count_findings(facts: RunFacts) -> Iterator[Sentence]:
    for name, rank in _SEVERITIES.items():
        if count := sum(finding.severity == name for finding in facts.outcomes.findings):
            yield Sentence(rank, f"{counted(count, name)} in the setup.")


def _doubts(facts: RunFacts) -> Iterator[Sentence]:
    """Say what problems could have been missed."""
    if not facts.outcomes.trained:
        yield Sentence(Rank.UNSURE, "Inspected, not trained: there are no steps to check.", "Inspected, not trained")
    elif not facts.steps.judged().size:
        brief = "Not checked for anomalies"
        yield Sentence(Rank.UNSURE, f"{brief}: SpikeAlerts has logged nothing.", brief)
    elif not facts.steps.judged(ALL_RULES).size and not facts.alerts and facts.steps.non_finite.first is None:
        text = f"No alerts so far, but spike detection needs {ARMED_AT} steps."
        yield Sentence(Rank.UNSURE, text, "Too short to check fully")
    if facts.missed:
        yield Sentence(Rank.UNSURE, f"Not checked for anomalies: {facts.missed}.", "Some steps were not checked")
    if facts.unreadable:
        yield Sentence(Rank.UNSURE, "Some records could not be read.", "Some records are unreadable")
    if facts.steps.ignored:
        yield Sentence(Rank.UNSURE, f"Ignored: {', '.join(sorted(facts.steps.ignored))}.", "Some alerts are ignored")


def _remarks(facts: RunFacts) -> Iterator[str]:
    """Say what does not change the level."""
    if facts.end is not None and facts.end.status == "stopped" and facts.outcomes.gave_up is None:
        yield f"Stopped early, after step {facts.last_step:,}."
    if facts.abandoned_alerts:
        yield f"A rollback abandoned {counted(facts.abandoned_alerts, 'alert')}."
