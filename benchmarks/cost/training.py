"""Whole runs under a real Trainer, against bare Lightning."""

import logging
import tempfile
import warnings
from functools import partial

import lightning as L
import numpy as np
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import TensorBoardLogger

from benchmarks.cost.turns import take_turns
from benchmarks.cost.workloads import Training

TURN = 5  # steps
WINDOW = 10  # turns: a logging period


def make_trainer(directory, callbacks, cuda=False, **options):
    warnings.simplefilter("ignore")
    warnings.filterwarnings("always", "HStats")
    for name in ("lightning.pytorch", "pytorch_lightning"):
        logging.getLogger(name).setLevel(logging.ERROR)
    return L.Trainer(
        accelerator="cuda" if cuda else "cpu",
        precision="bf16-mixed" if cuda else "32-true",
        devices=1,
        max_epochs=1,
        callbacks=callbacks,
        logger=TensorBoardLogger(directory),
        default_root_dir=directory,
        num_sanity_val_steps=0,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )


def train(size, make_callback, steps, cuda, clock):
    """Turns: the first steps with all that starts, five steps each, and what ends."""

    def after_batch(trainer, *_):
        if trainer.global_step % TURN == 0:
            if cuda:
                torch.cuda.synchronize()
            clock.end_turn()

    callbacks = [*([make_callback()] if make_callback else []), LambdaCallback(on_train_batch_end=after_batch)]
    with tempfile.TemporaryDirectory() as directory:
        module, trainer = Training(size), make_trainer(directory, callbacks, cuda, limit_val_batches=0)
        clock.end_turn()
        trainer.fit(module, size.batches(steps))
        clock.end_turn()


def compare(title, size, arms, *, cuda=False):
    """``arms`` gives each arm's callback and steps. Bare Lightning runs beside them for as long as the longest."""
    arms = {"bare": (None, max(steps for _, steps in arms.values()))} | arms
    seconds = take_turns({name: partial(train, size, make, steps, cuda) for name, (make, steps) in arms.items()})
    bare = np.array(seconds.pop("bare"))
    print(f"\n{title}: a bare step takes {np.median(bare) / TURN * 1000:.0f} ms\n")
    print("| arm | steps | while it trains | with start and end | start and end |\n|---|---|---|---|---|")
    for name, turns in seconds.items():
        ours, theirs = np.array(turns), np.append(bare[: len(turns) - 1], bare[-1])
        once = (ours - theirs)[[0, -1]].sum()
        print(
            f"| {name} | {arms[name][1]:,} | {ratio(ours[1:-1], theirs[1:-1])} | {ours.sum() / theirs.sum():.3f} "
            f"| {once:+.1f} s |",
            flush=True,
        )


def ratio(ours, theirs, window=WINDOW):
    """The ratio of the totals, and its standard error over windows of turns."""
    count = max(2, len(ours) // window)
    ratios = [
        a.sum() / b.sum() for a, b in zip(np.array_split(ours, count), np.array_split(theirs, count), strict=True)
    ]
    return f"{ours.sum() / theirs.sum():.3f} ± {np.std(ratios, ddof=1) / np.sqrt(count):.3f}"


def validate(size, make_callback, batches, clock):
    """Turns: a validation run each, in the course of training."""
    marks = {name: lambda *_: clock.end_turn() for name in ("on_validation_start", "on_validation_end")}
    first, last = (LambdaCallback(**{name: mark}) for name, mark in marks.items())
    with tempfile.TemporaryDirectory() as directory:
        trainer = make_trainer(
            directory, [first, *([make_callback()] if make_callback else []), last], val_check_interval=1
        )
        loader = torch.utils.data.DataLoader(list(size.batches(batches)), batch_size=None)
        trainer.fit(Training(size), size.batches(40), loader)


def compare_validation(title, size, make_callback, batches):
    arms = {"bare": None, "again": None, "ours": make_callback}
    seconds = take_turns({name: partial(validate, size, make, batches) for name, make in arms.items()})
    bare, again, ours = (np.array(turns[2::2]) for turns in seconds.values())
    print(f"validation, {title}: {ratio(ours, bare, 1)}; bare against bare {ratio(again, bare, 1)}", flush=True)
