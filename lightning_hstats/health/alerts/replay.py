"""Runs a `Detector` over a finished run."""

from collections.abc import Iterable, Sequence
from typing import Any

from lightning_hstats.health.alerts.detector import Detector, News, Place
from lightning_hstats.records.alerts import Alert, Ending, Incident, Signals
from lightning_hstats.records.rewinds import RewindEvent, as_ended

_SAME_ALERT_STEPS = 4  # by which other settings may date an onset differently


def replay(
    detector: Detector, windows: Iterable[Signals], told: Sequence[Alert] = (), rewinds: Sequence[RewindEvent] = ()
) -> list[Alert]:
    """Return the alerts on ``windows``, with how they ended.

    Args:
        told: The run's own alerts. Only they know of a single rank, and of what a trial of earlier weights showed.
        rewinds: What recovery did in the run. The detector goes back where the weights did.
    """
    news: list[News] = []
    wanted = {event.to_step for event in rewinds}
    baselines: dict[int, dict[str, Any]] = {}
    data_verdicts = [alert for alert in told if alert.ended == "data"]
    for signals in windows:
        first = int(signals.steps[0])
        if first in wanted:
            baselines[first] = detector.baselines()
        places = {}
        for anomaly in detector.judge(signals):
            same = [
                each for each in told if each.cause == "rank" and abs(each.step - anomaly.step) <= _SAME_ALERT_STEPS
            ]
            places[anomaly.key] = Place(lone_rank=same[0].rank if same else None)
        news += detector.conclude(places)
        if (signals.per_step.get("trial", signals.steps * 0) == 1).any():
            for alert in data_verdicts:
                if alert.step + (alert.ended_after or 0) == signals.step:
                    news += detector.blame_data(alert.step - _SAME_ALERT_STEPS)
        for event in rewinds:
            if event.step == signals.step + 1 and event.to_step in baselines:
                news += detector.release_pending()
                detector.go_back(baselines[event.to_step], event.onset, event.step)
    news += detector.finish()
    endings = [each for each in news if isinstance(each, Ending)]
    return [as_ended(each.alert, endings, rewinds) for each in news if isinstance(each, Incident)]
