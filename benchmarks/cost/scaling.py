"""A snapshot's time, peak memory, growth with steps, blocks and tokens, and the size of the logs."""

import io
import os
import resource
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch.callbacks import LambdaCallback

from benchmarks.cost.training import make_trainer, ratio
from benchmarks.cost.workloads import SMALL, Size, Training
from lightning_hstats import HStats
from lightning_hstats.functional.jsd import layer_jsd
from lightning_hstats.outputs import images


def timed(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


@torch.no_grad()
def snapshot():
    norm, head, states = torch.nn.LayerNorm(768), torch.nn.Linear(768, 50_257, bias=False), torch.randn(12, 256, 768)
    works = (
        lambda: layer_jsd(states, lambda rows: head(norm(rows)), 50_257),
        lambda: [head(layer).shape for layer in states],
        lambda: [head(half).shape for half in states.view(24, 128, 768)],  # as a snapshot cuts them
    )
    ours, whole, cut = np.array([[timed(work) for work in works] for _ in range(13)])[1:].T
    print(
        f"JSD of 12 × 256 × 50,257 at width 768, against the head's products: {ratio(ours, whole, 1)} "
        f"with a block at a time, {ratio(ours, cut, 1)} with the same chunks"
    )


def fit(size, steps, *callbacks):
    with tempfile.TemporaryDirectory() as directory:
        make_trainer(directory, list(callbacks), limit_val_batches=0).fit(Training(size), size.batches(steps))
        return sum(path.stat().st_size for path in Path(directory).rglob("*") if path.is_file())


def peak_memory(watched):
    """Run it in a process of its own. The whole sequence is the probe."""
    size = Size(blocks=4, width=64, rows=1, length=4096, words=150_000)
    fit(size, 2, *[HStats(probe=next(size.batches(1)))] * watched)
    print(f"peak memory, 150,000 words and 4,096 tokens, {'HStats()' if watched else 'bare'}: {_peak():,.0f} MB")


def _peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def _own_seconds(callback):
    return callback._run.engine._run.capture.stopwatch.seconds


def more_steps(steps=3000):
    images.draw = lambda subject: None  # it follows the clock, not the steps
    callback, marks = HStats(), {}

    def note(trainer, *_):
        if trainer.global_step % (steps // 20) == 0:
            torch.save(callback.state_dict(), buffer := io.BytesIO())
            resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20
            marks[trainer.global_step] = _own_seconds(callback), resident, buffer.tell()

    fit(Size(blocks=2, width=32, rows=2, length=32), steps, callback, LambdaCallback(on_train_batch_end=note))
    for step in (steps // 10, steps):
        (before, *_), (now, resident, state) = marks[step - steps // 20], marks[step]
        cost = (now - before) / (steps // 20) * 1000
        print(f"at step {step:,}: {cost:.2f} ms a step, {resident:,.0f} MB resident, state of {state:,} bytes")


def more_work():
    images.draw = lambda subject: None
    base = replace(SMALL, blocks=2, rows=2)
    for name, size in {
        "2 blocks, 256 tokens": base,
        "20 blocks": replace(base, blocks=20),
        "2,560 tokens": replace(base, rows=20),
    }.items():
        callback, marks = HStats(), []
        note = LambdaCallback(on_train_batch_end=lambda *_, c=callback, m=marks: m.append(_own_seconds(c)))
        fit(size, 51, callback, note)
        print(f"{name}: {statistics.mean(np.diff(marks)) * 1000:.2f} ms a step")


def log_size(steps=200):
    """Histograms fill out with the tokens of a window, so the model is narrow and its batches are not."""
    images.draw = lambda subject: None
    written = fit(Size(blocks=32, width=32, rows=4, length=128), steps, HStats())
    print(f"logs of 32 blocks, from {steps} steps and without images: {written / steps / 10:,.0f} MB in 100,000 steps")
