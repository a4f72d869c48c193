"""Runs `Checks` over the first steps of the healthy runs, where every finding would be a false one."""

import logging
import tempfile
from itertools import islice

import torch

from benchmarks.alerts.record import runs
from benchmarks.alerts.runs import Training, batches
from lightning_hstats import Checks, Recorder

STEPS = 130  # three epochs of the runs that have them


def findings_of(run):
    training, found = Training(run), []
    with (
        tempfile.TemporaryDirectory() as scratch,
        Recorder(training.model, [Checks(on_finding=found.append)], log_dir=scratch) as recorder,
    ):
        for step, batch in enumerate(islice(batches(run, 0), STEPS)):
            epoch, batch_idx = divmod(step, run.epoch_steps)
            training.prepare(step, batch)
            recorder.start_batch(batch, epoch=epoch, batch_idx=batch_idx)
            loss = training.loss(training.model, batch)
            loss.backward()
            recorder.before_update(training.optimizer)
            training.update()
            recorder.end_batch(loss)
    return found


def main():
    torch.set_num_threads(1)
    logging.getLogger("lightning.pytorch.hstats").setLevel(logging.ERROR)
    healthy = [run for group in runs("report", short=True).values() for run in group if not run.causes]
    found = [f"{run.name}: {finding}" for run in healthy for finding in findings_of(run)]
    print(*found, f"{len(found)} findings in {len(healthy)} healthy runs of {STEPS} steps", sep="\n")


if __name__ == "__main__":
    main()
