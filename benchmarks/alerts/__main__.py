"""Scores `SpikeAlerts` on recorded runs, which are trained first if need be, or on the logs of real runs."""

import argparse
import math
import statistics
from collections import Counter
from pathlib import Path

import numpy as np

from benchmarks.alerts.curves import score_curves
from benchmarks.alerts.record import SEEDS, TRACES, record, runs
from benchmarks.alerts.runs import HELD_OUT, ONE_BLOCK, SLOW, SUDDEN
from lightning_hstats import Alert, SpikeAlerts, read_run

IN_TIME = 25  # steps after a sudden fault
APART = 10  # a peer's alarms that are closer count as one
HEADER = (
    "| runs | detector | caught | sudden ones dated to 2 steps | right block | cause: right / none / wrong "
    "| false alerts in healthy steps | median delay of slow faults | further alerts |"
)


def peer_alerts(peer, history):
    series = (np.concatenate([s.per_step[name] for s in history.signals]).tolist() for name in ("loss", "grad_norm"))
    steps = [step for step, alarm in enumerate(peer(*series)) if alarm]
    firsts = [step for step, before in zip(steps, [-math.inf, *steps], strict=False) if step - before > APART]
    return steps, [Alert(step=step, raised_at=step, kind="spike", signal="") for step in firsts]


def score(name, results, details):
    """``results`` holds a run, the steps with an alarm, and the alerts. A fault is scored by its first alert."""
    counts, delays = Counter(), []
    for run, alarms, alerts in results:
        onset = run.onset if run.causes else run.steps
        healthy = onset - 70 if run.scenario == "second_fault" else onset
        false = [alert for alert in alerts if alert.raised_at < healthy]
        raised = next((step for step in alarms if step >= onset), math.inf)
        caught = raised < (onset + IN_TIME if run.scenario in SUDDEN | HELD_OUT else run.steps)
        alert = next((alert for alert in alerts if caught and alert.raised_at == raised), None)
        counts.update(false=len(false), healthy=healthy, faults=bool(run.causes), caught=caught)
        counts["repeats"] += max(0, sum(alert.raised_at >= onset for alert in alerts) - 1)
        delays += [raised - onset] if run.scenario in SLOW else []
        if caught and run.scenario in SUDDEN | HELD_OUT:
            counts.update(sudden=1, dated=abs((alert.step if alert else raised) - onset) <= 2)
        cause = alert and alert.cause
        misplaced = run.scenario in ONE_BLOCK and not (alert and alert.layer == run.block)
        counts.update(one_block=run.scenario in ONE_BLOCK, misplaced=misplaced)
        if cause in run.causes:
            counts["right"] += 1
        elif run.causes:
            counts["wrong" if cause else "none"] += 1
        if details and (false or misplaced or (run.causes and cause not in run.causes)):
            told = [f"false: {brief(each)}" for each in false]
            if run.causes:
                told.append(brief(alert) if alert else "missed")
            print(f"{run.name} (step {onset}, block {run.block}):", *told, sep="\n    ")
    delay = statistics.median(delays or [math.inf])
    cells = [
        f"{counts['caught']} of {counts['faults']}",
        f"{counts['dated']} of {counts['sudden']}",
        f"{counts['one_block'] - counts['misplaced']} of {counts['one_block']}" if details else "–",
        f"{counts['right']} / {counts['none']} / {counts['wrong']}" if details else "–",
        f"{counts['false']} in {counts['healthy']:,}",
        "–" if delay == math.inf else f"{delay:g}",
        str(counts["repeats"]),
    ]
    return f"| {name} | {' | '.join(cells)} |"


def brief(alert):
    where = f"{alert.kind} of {alert.signal} in block {alert.layer} from step {alert.step}, raised at {alert.raised_at}"
    return f"{where}; cause {alert.cause}: {'; '.join(map(str, alert.evidence))}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("split", choices=SEEDS, nargs="?", default="report")
    parser.add_argument("--peers", action="store_true", help="score other detectors too; see benchmarks/peers.txt")
    parser.add_argument("--pretrained", action="store_true", help="add a fine-tune of distilgpt2, which is downloaded")
    parser.add_argument("--short", action="store_true", help="train a third fewer healthy runs")
    parser.add_argument("--curves", type=Path, metavar="FOLDER", help="score the CSV logs in this folder instead")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="keep only every N-th step of those logs")
    arguments = parser.parse_args()
    if arguments.curves:
        return score_curves(arguments.curves, arguments.every)
    peers = {}
    if arguments.peers:
        from benchmarks.alerts.peers import PEERS as peers  # their packages are optional
    rows = []
    for group, chosen in runs(arguments.split, pretrained=arguments.pretrained, short=arguments.short).items():
        for run in chosen:
            record(run)
        histories = {run: read_run(TRACES / run.name) for run in chosen}
        ours = {run: SpikeAlerts().replay(history) for run, history in histories.items()}
        results = [(run, [alert.raised_at for alert in ours[run]], ours[run]) for run in chosen]
        rows.append(f"| {group} " + score("SpikeAlerts", results, True))
        for name, peer in peers.items():
            results = [(run, *peer_alerts(peer, histories[run])) for run in chosen]
            rows.append(f"| {group} " + score(name, results, False))
    print("", HEADER, "|---" * 9 + "|", *rows, sep="\n")


if __name__ == "__main__":
    main()
