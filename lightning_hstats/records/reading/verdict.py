"""How a run stands now, in a colour and a few sentences that each begin with the outcome."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from lightning_hstats.figures.style import counted, number, visible
from lightning_hstats.records.alerts import ARMED_AT, Alert
from lightning_hstats.records.reading.facts import ALL_RULES, RunFacts, facts_of
from lightning_hstats.records.reading.non_finite import LOSS
from lightning_hstats.records.reading.outcomes import Outcomes
from lightning_hstats.records.reading.runs import History
from lightning_hstats.records.views.signals import LABELS

_SETTLED = ("passed", "undone", "data")  # the endings of an alert after which a run is sound
_DATA_RESTART = "data_position"  # an alert names this signal only if the resume has lost nothing else
_NAMED_FINDINGS = 2  # of one severity, with their sentences; the others are only listed
_NAMED_SETS = 2  # of validation, likewise
_ROUNDED_FACTOR = 1.5  # from which one decimal is enough
_PATTERNS: dict[str | None, str] = {
    "overfitting": " It looks like overfitting: it fell at first, and the training loss has kept falling.",
    "forgetting": " It looks like forgetting: it never improved, while a harder validation set did.",
}
# What an alert about a resume names instead of a signal.
_RESUMED = {"optimizer_state": "optimizer's state", "data_position": "place in the data"}


class Rank(IntEnum):
    """What a sentence of a verdict is about, worst first. Runs are sorted by their first."""

    NOT_FINITE = 0
    GAVE_UP = 1
    FAILED = 2
    UNSTABLE = 3
    ERROR = 4
    SILENT = 5  # the first that is amber
    VALIDATION = 6
    WARNING = 7
    RECOVERED = 8
    UNSURE = 9
    FINE = 10  # green


class Sentence(NamedTuple):
    rank: Rank
    text: str


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """What can be said of a run. Only "good" means that its steps were judged and were healthy."""

    level: str  # "bad", "unsure" or "good"
    status: str  # as in the report's JSON: "alerts", "healthy", "warming_up", "incomplete" or "unwatched"
    brief: str  # `text` without the names of the checks that passed
    text: str
    order: tuple[float, ...]  # sorts the worst run first
    worst: Alert | None
    judged: str  # which steps, in words
    non_finite_since: int | None  # the step from which the training loss has stayed non-finite
    silent: bool


def judge(history: History) -> Verdict:
    """Give the verdict on a run, or on a branch that it abandoned."""
    return verdict_of(facts_of(history))


def verdict_of(facts: RunFacts) -> Verdict:
    """Put a run's facts into a verdict."""
    sentences = [
        *_about_values(facts),
        *_about_the_end(facts),
        *_about_alerts(facts),
        *_about_recovery(facts.outcomes),
        *_about_validation(facts),
        *_about_findings(facts),
        *_doubts(facts),
    ]
    sentences.sort(key=lambda sentence: sentence.rank)
    rank = sentences[0].rank if sentences else Rank.FINE
    said = [sentence.text for sentence in sentences] or ["No alerts."]
    if facts.end is not None and facts.end.status == "stopped" and facts.outcomes.gave_up is None:
        said.append(f"Stopped early, after step {facts.last_step:,}.")
    if facts.abandoned_alerts:
        said.append(f"{facts.abandoned_alerts:,} abandoned by a rollback.")
    brief = text = " ".join(said)
    if checks := facts.outcomes.checks.passed:
        passed = f"{counted(len(checks), 'check')} passed"
        brief, text = f"{brief} {passed}.", f"{brief} {passed}: {', '.join(checks)}."
    worst = max(facts.alerts, key=severity, default=None)
    return Verdict(
        level=_level(rank),
        status=_status(facts, rank),
        brief=visible(brief),
        text=visible(text),
        order=(rank, -_size(worst) if worst else 0.0),
        worst=worst,
        judged=facts.steps.describe_judged(),
        non_finite_since=facts.steps.non_finite.ongoing(facts.outcomes.recovery_events).get(LOSS),
        silent=facts.silent,
    )


def severity(alert: Alert) -> tuple[int, float, int]:
    """Rank an alert. Of those that last, the first is worst, since the trouble began there; of others, the largest."""
    if alert.ended == "lasted" and not has_settled(alert):
        return 2, 0.0, -alert.step
    return (0 if has_settled(alert) else 1), _size(alert), -alert.step


def has_settled(alert: Alert) -> bool:
    """Tell whether an alert has passed, was undone or was a change of data, as a restart of the data is too."""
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
        since = min(ongoing.values())
        yield Sentence(Rank.NOT_FINITE, f"Not finite since step {since:,}: the {' and the '.join(ongoing)}.")
    elif first is not None and not any(alert.kind == "non_finite" for alert in facts.alerts):
        yield Sentence(Rank.RECOVERED, f"Finite again: values were not finite by step {first:,}.")


def _about_the_end(facts: RunFacts) -> Iterator[Sentence]:
    end = facts.end
    if end is not None and end.status == "failed":
        yield Sentence(Rank.FAILED, f"Failed with {end.error or 'an exception'} after step {end.step:,}.")
    if facts.silent:
        yield Sentence(Rank.SILENT, f"Silent since step {facts.last_step:,}: its next record is long overdue.")
    if facts.earlier_failures:
        last, count = facts.earlier_failures[-1], len(facts.earlier_failures)
        times = "" if count == 1 else f" {count:,} times, last"
        failure = f"{times} with {last.error or 'an exception'} after step {last.step:,}"
        yield Sentence(Rank.RECOVERED, f"Resumed after it failed{failure}.")


def _about_alerts(facts: RunFacts) -> Iterator[Sentence]:
    if not facts.alerts:
        return
    worst = max(facts.alerts, key=severity)
    if worst.signal == _DATA_RESTART:
        outcome = f"The data restarted at step {worst.step:,}"
    elif worst.ended == "passed":
        after = "" if worst.ended_after is None else f" after {counted(worst.ended_after, 'step')}"
        outcome = f"Trouble at step {worst.step:,} passed{after}"
    elif worst.ended == "undone":
        outcome = f"Trouble at step {worst.step:,} was undone"
    elif worst.ended == "data":
        outcome = f"The data changed at step {worst.step:,}"
    elif worst.ended == "lasted":
        outcome = f"Unstable since step {worst.step:,}"
    else:
        outcome = f"Trouble at step {worst.step:,}, not seen to pass"
    text = f"{outcome}: {_what_moved(worst, facts.outcomes.labels)}."
    if len(facts.alerts) > 1:
        text += f" It is the worst of {len(facts.alerts):,} alerts."
    not_finite = any(alert.kind == "non_finite" and not has_settled(alert) for alert in facts.alerts)
    if has_settled(worst):
        yield Sentence(Rank.RECOVERED, text)
    else:
        yield Sentence(Rank.NOT_FINITE if not_finite else Rank.UNSTABLE, text)


def _what_moved(alert: Alert, labels: dict[str, str]) -> str:
    names = LABELS | _RESUMED | labels
    subject = f"the {names.get(alert.signal, alert.signal.replace('_', ' '))}"
    if alert.layer is not None:
        subject += f" of block {alert.layer}"
    if alert.kind == "non_finite":
        return f"{subject} was not finite"
    if alert.kind == "resume":
        return f"{subject} did not carry over a resume"
    if alert.value is None or alert.baseline is None:
        return f"{subject} had a {alert.kind}"
    moved = "rose" if alert.value > alert.baseline else "fell"
    return f"{subject} {moved} from {number(alert.baseline)} to {number(alert.value)}"


def _about_recovery(outcomes: Outcomes) -> Iterator[Sentence]:
    rewinds, event = outcomes.rewinds, outcomes.gave_up
    stops = [each for each in outcomes.recovery_events if each.stop_reason is not None]
    if event is not None:
        action = f"restored step {event.to_step:,} and stopped" if event.restored else "stopped"
        text = f"Given up at step {event.step:,}: recovery {action} the run, since {event.stop_reason}."
        yield Sentence(Rank.GAVE_UP, text)
    elif stops:
        yield Sentence(Rank.RECOVERED, f"Resumed after recovery gave up at step {stops[-1].step:,}.")
    if rewinds:
        last = rewinds[-1]
        times = "" if len(rewinds) == 1 else f" {len(rewinds):,} times, last"
        rate = "" if last.lr_factor == 1 else f", with the rate × {last.lr_factor:.3g}"
        if last.max_lr is not None:
            rate += f", at a rate of at most {last.max_lr:.3g}"
        yield Sentence(Rank.RECOVERED, f"Rewound{times} at step {last.step:,} to step {last.to_step:,}{rate}.")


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
        yield Sentence(Rank.VALIDATION, text)
    if others := [split for split, _ in worse[_NAMED_SETS:]]:
        yield Sentence(Rank.VALIDATION, f"Also worse: {', '.join(others)}.")


def _about_findings(facts: RunFacts) -> Iterator[Sentence]:
    for rank, name in ((Rank.ERROR, "error"), (Rank.WARNING, "warning")):
        findings = [finding for finding in facts.outcomes.findings if finding.severity == name]
        for finding in findings[:_NAMED_FINDINGS]:
            yield Sentence(rank, f"{name.capitalize()} ({finding.check}): {finding.summary}".rstrip(":. ") + ".")
        others = [finding.check for finding in findings[_NAMED_FINDINGS:]]
        if others:
            yield Sentence(rank, f"{counted(len(others), f'more {name}')}: {', '.join(others)}.")


def _doubts(facts: RunFacts) -> Iterator[Sentence]:
    """Say what trouble could have been missed."""
    if not facts.outcomes.trained:
        yield Sentence(Rank.UNSURE, "Inspected, not trained: there are no steps to judge.")
    elif not facts.steps.judged().size:
        yield Sentence(Rank.UNSURE, "Not judged: SpikeAlerts has logged nothing.")
    elif not facts.steps.judged(ALL_RULES).size and not facts.alerts and facts.steps.non_finite.first is None:
        rules = f"spikes, drops and drift are judged from the {ARMED_AT}th step on"
        yield Sentence(Rank.UNSURE, f"Too short to judge in full: no value was non-finite, and {rules}.")
    if facts.missed:
        yield Sentence(Rank.UNSURE, f"Not judged: {facts.missed}.")
    if facts.unreadable:
        yield Sentence(Rank.UNSURE, "Some records could not be read.")
    if facts.steps.ignored:
        yield Sentence(Rank.UNSURE, f"Ignored: {', '.join(sorted(facts.steps.ignored))}.")
