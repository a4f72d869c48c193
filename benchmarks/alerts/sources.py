"""Scores the alerts on each source's loss: on the healthy runs with sources, and where one source turns into noise."""

import argparse
import logging
import shutil
import tempfile
from collections.abc import Iterator

import torch

from benchmarks.alerts.models import token_ids
from benchmarks.alerts.record import SEEDS, TRACES
from benchmarks.alerts.runs import HEALTHY, Run, Training, batches
from lightning_hstats import DataLoss, Recorder, SpikeAlerts, Stability, read_run
from lightning_hstats.outputs import images

MIXES = ("gradual_mix", "sudden_mix", "returning_source")
FAULTS = ("binary_noise", "shuffled_source")
ROWS, LENGTH, MIX_STEPS, FAULT_STEPS = 8, 48, 600, 3


def with_names(run: Run) -> Iterator[dict]:
    """A healthy run's own batches. Its rows get a common source, one that takes over halfway, and a rare one."""
    draw = run.draw("sources")
    for step, ids in enumerate(batches(run, 0)):
        weights = [85, 14, 1] if step < run.steps / 2 else [14, 85, 1]
        yield {"ids": ids, "source": draw.choices(["first", "second", "rare"], weights, k=len(ids))}


def mixed(run: Run) -> Iterator[dict]:
    """Rows of prose, code and, rarely, tables. In a faulty run two rows of each batch are code."""
    draw = run.draw("sources")
    for step in range(run.onset + 50 if run.scenario in FAULTS else MIX_STEPS):
        code = {
            "gradual_mix": 10 + 70 * step / MIX_STEPS,
            "sudden_mix": 70 if step < 300 else 10,
            "returning_source": 0 if 200 <= step < 450 else 25,
        }.get(run.scenario)
        names = ["prose"] * (ROWS - 2) + ["code"] * 2
        if code is not None:
            names = draw.choices(["prose", "code", "tables"], [98 - code, code, 2], k=ROWS)
        texts = [token_ids(name, run.model) for name in names]
        ids = torch.stack([text[draw.randrange(len(text) - LENGTH) :][: LENGTH + 1] for text in texts])
        if run.scenario == "binary_noise" and 0 <= step - run.onset < FAULT_STEPS:
            ids[-2:] = torch.randint(256, (2, LENGTH + 1))
        if run.scenario == "shuffled_source" and 0 <= step - run.onset < FAULT_STEPS:
            ids[-2:] = ids[-2:, torch.randperm(LENGTH + 1)]
        yield {"ids": ids, "source": names}


def recorded(run: Run):
    """Train once. The recorded signals are replayed from then on."""
    folder = TRACES / f"sources-{run.name}"
    if not folder.exists():
        training = Training(run)
        with tempfile.TemporaryDirectory() as scratch:
            with Recorder(training.model, [Stability(), SpikeAlerts(), DataLoss()], log_dir=scratch) as recorder:
                for step, batch in enumerate(with_names(run) if run.scenario in HEALTHY else mixed(run)):
                    training.prepare(step, batch["ids"])
                    recorder.start_batch(batch, epoch=0, batch_idx=step)
                    loss = training.loss(training.model, batch["ids"])
                    loss.backward()
                    recorder.before_update(training.optimizer)
                    training.update()
                    recorder.end_batch(loss)
            shutil.copytree(scratch, folder)
    return read_run(folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("split", choices=SEEDS, nargs="?", default="report")
    seed = SEEDS[parser.parse_args().split]
    torch.set_num_threads(1)
    images.draw = lambda subject: None
    logging.getLogger("lightning.pytorch.hstats").setLevel(logging.ERROR)
    runs = [Run(scenario, model, seed) for scenario in (*FAULTS, *MIXES) for model in ("gpt", "llama")]
    runs += [Run(scenario, ("llama", "gpt")[index % 2], seed) for index, scenario in enumerate(HEALTHY)]
    for run in runs:
        history = recorded(run)
        alerts, steps = SpikeAlerts().replay(history), history.signals[-1].step + 1
        planted = f", with a fault at step {run.onset}" if run.scenario in FAULTS else ""
        print(f"{run.name}: {len(alerts)} alerts in {steps:,} steps{planted}", flush=True)
        for alert in alerts:
            print(f"    step {alert.step}: {alert.signal} {alert.baseline:.3g} → {alert.value:.3g}; {alert.source=}")


if __name__ == "__main__":
    main()
