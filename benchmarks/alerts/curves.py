"""Scores `SpikeAlerts.replay` on the logs of real runs: a folder of CSV files with `step` and `loss`."""

from pathlib import Path

import pandas as pd

from lightning_hstats import SpikeAlerts

IN_TIME, AFTERMATH = 25, 200  # steps from an onset
# The onsets of lasting rises of the loss, model-labelled, by file name. Other files are taken to have none.
EVENTS = {
    "pythia-160m-seed4": [1317],
    "pythia-160m-seed5": [1456],
    "pythia-410m-seed3": [75002],
    "pythia-70m-seed5": [114001],
}


def score_curves(folder: Path, every: int) -> None:
    print("| run | steps | event: raised at | other alerts |\n|---|---|---|---|")
    events = caught = others = steps = 0
    for path in sorted(folder.glob("*.csv*")):
        name, table = path.name.partition(".csv")[0], pd.read_csv(path)
        raised = [alert.raised_at for alert in SpikeAlerts().replay(table[table["step"] % every == 0])]
        near = {at: [step for step in raised if -IN_TIME <= step - at <= AFTERMATH] for at in EVENTS.get(name, [])}
        other = [step for step in raised if not any(step in each for each in near.values())]
        span = table["step"].max() - table["step"].min() + 1
        print(f"| {name} | {span:,} | {near or ''} | {other or ''} |", flush=True)
        caught += sum(bool(each) and each[0] <= at + IN_TIME for at, each in near.items())
        events, others, steps = events + len(near), others + len(other), steps + span
    print(f"\n{caught} of {events} events within {IN_TIME} steps; {others} other alerts in {steps:,} steps")
