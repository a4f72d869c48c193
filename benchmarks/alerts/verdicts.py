"""Trains runs with validation sets, and scores the verdict on each set."""

import logging
import tempfile
from itertools import islice
from typing import NamedTuple

import torch

from benchmarks.alerts.models import token_ids
from benchmarks.alerts.runs import Run, Training, batches
from lightning_hstats import PositionLoss, Recorder, read_run
from lightning_hstats.outputs import images

LENGTH = 48


class Case(NamedTuple):
    scenario: str
    steps: int | None  # None for all of the scenario's
    expected: dict[str, str]  # by set: "fine", or the pattern of one that gets worse
    repeats: int | None = None  # only so many batches are trained on, again and again


SOUND = dict.fromkeys(("prose", "tiny", "random", "once"), "fine")
CASES = {
    "healthy": Case("short_warmup", 400, SOUND),
    "a high rate": Case("high_rate", 400, SOUND),
    "small batches": Case("small_batches", 400, SOUND),
    "a small set, learnt by heart": Case("short_warmup", 400, {"prose": "overfitting"}, repeats=8),
    "a fine-tune on other data": Case("new_data", None, {"code": "forgetting", "prose": "fine"}),
}


def validation_rows(name: str, step: int) -> torch.Tensor:
    """The set "random" has other rows each time, and "tiny" has one row."""
    text, seed = token_ids("code" if name == "code" else "prose", "gpt"), step if name == "random" else 0
    count = {"tiny": 1, "random": 4}.get(name, 64)
    starts = torch.randint(len(text) - LENGTH, (count,), generator=torch.Generator().manual_seed(seed))
    return torch.stack([text[start : start + LENGTH + 1] for start in starts])


def train(case: Case, directory: str) -> None:
    run = Run(case.scenario, "gpt", 40)
    training, data = Training(run), list(batches(run, 0))
    data = data[: case.repeats] * (case.steps // case.repeats) if case.repeats else data[: case.steps]
    first = run.onset if case.scenario == "new_data" else 0  # the steps before it are pretraining
    for step, batch in enumerate(data[:first]):
        training.prepare(step, batch)
        training.loss(training.model, batch).backward()
        training.update()
    with Recorder(training.model, [PositionLoss(every_n_steps=25)], log_dir=directory) as recorder:
        for step, batch in islice(enumerate(data), first, None):
            training.prepare(step, batch)
            recorder.start_batch(batch)
            (loss := training.loss(training.model, batch)).backward()
            recorder.before_update(training.optimizer)
            training.update()
            recorder.end_batch(loss)
            for name in case.expected:
                if step == first or (name != "once" and (step - first) % (5 if first else 20) == 0):
                    with recorder.evaluation(name), torch.no_grad():
                        recorder.start_batch(rows := validation_rows(name, step))
                        training.loss(training.model, rows)
                        recorder.end_batch()


def main():
    torch.set_num_threads(1)
    images.draw = lambda subject: None
    logging.getLogger("lightning.pytorch.hstats").setLevel(logging.ERROR)
    for title, case in CASES.items():
        with tempfile.TemporaryDirectory() as scratch:
            train(case, scratch)
            for name, found in read_run(scratch).validation.items():
                said = (found.pattern or "worse") if found.is_worse else "fine"
                losses = f"best {found.best_loss:.2f} at step {found.best_step}, last {found.loss:.2f}"
                print(f"{title}, set {name}: {said}, expected {case.expected[name]} ({losses})")


if __name__ == "__main__":
    main()
