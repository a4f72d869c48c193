"""Scores `SpikeAlerts` and its peers on recorded runs. Runs that are not recorded yet are trained first."""

import argparse
import math
import statistics
from collections import Counter

import numpy as np

from benchmarks.alerts.peers import PEERS
from benchmarks.alerts.record import SEEDS, TRACES, record, runs
from benchmarks.alerts.runs import ONE_BLOCK, SLOW, SUDDEN
from lightning_hstats import Alert, SpikeAlerts, read_run

ARMED = 100  # earlier alarms count for and against nobody
IN_TIME = 25  # steps after a sudden fault
APART = 10  # a peer's alarms that are closer count as one


def peer_alerts(peer, history):
    series = (np.concatenate([s.per_step[name] for s in history.signals]).tolist() for name in ("loss", "grad_norm"))
    steps = [step for step, alarm in enumerate(peer(*series)) if alarm]
    firsts = [step for step, before in zip(steps, [-math.inf, *steps], strict=False) if step - before > APART]
    return steps, [Alert(step=step, raised_at=step, kind="spike", signal="") for step in firsts]


def score(name, results, details):
    """``results`` holds a run, the steps with an alarm, and the alerts."""
    counts, delays = Counter(), {scenario: [] for scenario in SLOW}
    for run, alarms, alerts in results:
        faulted = run.scenario in SUDDEN + SLOW
        onset = ARMED if run.scenario == "divergence" else run.onset if faulted else run.steps
        false = [alert for alert in alerts if ARMED <= alert.raised_at < onset]
        counts.update(false=len(false), healthy=onset - ARMED, faults=faulted)
        raised = next((step for step in alarms if step >= onset), math.inf)
        caught = raised < (onset + IN_TIME if run.scenario in SUDDEN else run.steps)
        counts["caught"] += caught
        if run.scenario in SLOW:
            delays[run.scenario].append(raised - onset)
        elif faulted and caught:
            alert = next((alert for alert in alerts if alert.raised_at == raised), None)
            counts.update(sudden=1, dated=abs((alert.step if alert else raised) - onset) <= 2)
            counts["placed"] += bool(run.scenario in ONE_BLOCK and alert and alert.layer == run.block)
        counts["one block"] += run.scenario in ONE_BLOCK
        counts["one block, caught"] += run.scenario in ONE_BLOCK and caught
        counts["repeats"] += max(0, sum(alert.raised_at >= onset for alert in alerts) - 1)
        if details and (false or faulted != caught):
            print(f"{run.name}: {'missed' if faulted != caught else ''}", *map(brief, false))
    medians = [statistics.median(each) for each in (*delays.values(), sum(delays.values(), []))]  # noqa: RUF017
    cells = [
        f"{counts['caught']} of {counts['faults']}",
        f"{counts['dated']} of {counts['sudden']}",
        f"{counts['placed']} of {counts['one block']} ({counts['one block, caught']} caught)" if details else "–",
        f"{counts['false']} in {counts['healthy']:,} ({1e4 * counts['false'] / counts['healthy']:.1f})",
        " / ".join("never" if median == math.inf else f"{median:g}" for median in medians),
        str(counts["repeats"]),
    ]
    return f"| {name} | {' | '.join(cells)} |"


def brief(alert):
    return f"false {alert.kind} of {alert.signal} at {alert.step}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("split", choices=SEEDS, nargs="?", default="report")
    chosen = runs(parser.parse_args().split)
    for run in chosen:
        record(run)
    histories = {run: read_run(TRACES / run.name) for run in chosen}
    ours = {run: SpikeAlerts().replay(history) for run, history in histories.items()}
    rows = [score("SpikeAlerts", [(run, [a.raised_at for a in ours[run]], ours[run]) for run in chosen], True)]
    for name, peer in PEERS.items():
        rows.append(score(name, [(run, *peer_alerts(peer, histories[run])) for run in chosen], False))
    print(
        "\n| detector | caught | dated | right block | false (per 10,000) | delay: ramp / divergence / all | repeats |"
    )
    print("|---|---|---|---|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
