"""Bytes and launches of both paths, and the cost on an H100 that follows from them. It needs Triton, but no GPU."""

import tempfile
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from time import perf_counter
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from lightning.pytorch.callbacks import LambdaCallback

from benchmarks.cost.counting import counting
from benchmarks.cost.training import make_trainer
from benchmarks.cost.workloads import GPT2, Size, Training
from lightning_hstats import HStats, PositionLoss, SpikeAlerts
from lightning_hstats.kernels.choice import Kernels, PassMeter
from lightning_hstats.kernels.pairs import Boundaries, boundary_table
from lightning_hstats.model.capture import backlog
from lightning_hstats.outputs import images

BANDWIDTH, FLOPS, LAUNCH = 3.35e12, 400e12, 2e-6  # bytes a second; of training; the device's seconds for a small kernel
HOST_LAUNCH = 10e-6  # seconds that the host takes for an operator, for which a device that has caught up waits
PERIOD = 50  # steps, in which all defaults but JSD come round
WAITING = [24, 49, 74, 99]  # of 100 steps, those that judge or log
HEAD_PERIOD = PositionLoss().run_head_every_n_steps


class Model(NamedTuple):
    size: Size  # of one rank's batch
    parameters: float
    ranks: int  # over which weights and gradients are sharded
    states: torch.dtype
    losses: str = "graph"  # or "logits" in a compiled step, or "head" or "log_probs" under a fused loss


ONE_BILLION = Size(blocks=16, width=2048, rows=4, length=4096, words=128_256)
MODELS = {
    "GPT-2 small": Model(GPT2, 124e6, 1, torch.float32),  # under autocast the residual stream stays float32
    "GPT-2 small, compiled": Model(GPT2, 124e6, 1, torch.float32, "logits"),
    "1B, fused loss": Model(ONE_BILLION, 1.24e9, 8, torch.bfloat16, "head"),
    "1B, fused loss with log_probs": Model(ONE_BILLION, 1.24e9, 8, torch.bfloat16, "log_probs"),
    "7B, FSDP": Model(Size(blocks=32, width=4096, rows=2, length=4096, words=32_000), 6.7e9, 64, torch.bfloat16),
}


@cache
def bytes_per_state(path, dtype, width=1024):
    """With a segment's end at every 16th token."""
    places = torch.arange(2 * 64).view(2, 64)
    boundaries = Boundaries(places % 16, places >= 0, places % 64, boundary_table([0], places.device))
    states = torch.randn(2, 64, width).to(dtype)
    with counting(path) as counter:
        kernels = Kernels()
        (meter := PassMeter(kernels, boundaries)).add(states)
        before = counter.bytes, counter.launches
        meter.add(states)
    assert kernels.name == path
    return (counter.bytes - before[0]) / states.numel(), counter.launches - before[1]


@cache
def bytes_per_logit(path, dtype=torch.bfloat16):
    logits, targets = torch.randn(2, 8, 32_000).to(dtype), torch.zeros(2, 8, dtype=torch.long)
    with counting(path) as counter:
        (kernels := Kernels()).fuses(logits)
        before = counter.bytes
        kernels.token_losses(logits, targets)
    return (counter.bytes - before) / logits.numel()


def per_step(path, size, *callbacks, first=1, steps=PERIOD):
    """Return the launches and the bytes of torch's operators on each of ``steps`` steps from step ``first`` on."""
    marks = []
    with (
        tempfile.TemporaryDirectory() as directory,
        counting(path, kernel_bytes=False) as counter,
        patch("lightning_hstats.kernels.triton_path._STATE_TOKENS", 16),  # the interpreter takes long for each tile
        ExitStack() as early,
    ):

        def note(trainer, *_):
            if trainer.global_step >= first - 1:  # one step ahead, on which the kernels are checked
                early.close()
            marks.append((counter.launches, counter.bytes))

        early.enter_context(patch.object(Kernels, "fuses", return_value=False))  # Triton's interpreter is slow
        trainer = make_trainer(directory, [LambdaCallback(on_train_batch_start=note), *callbacks], limit_val_batches=0)
        trainer.fit(Training(size), size.batches(first + steps + 2))  # Lightning fetches one batch ahead
    return np.diff(marks[first:-1], axis=0)


def quiet(**options):
    """A stand-in's few tokens are so noisy that they would raise alerts."""
    return HStats(extra=[SpikeAlerts(sensitivity=0.01)], **options)


def narrowed(size):
    """A stand-in with as many modules and operators, and almost no arithmetic."""
    return replace(size, width=32, rows=1, length=16, words=256)  # in shorter rows the label shift is unclear


@cache
def launches(path, size):
    """Return the mean launches of an ordinary step, and those of a period's two steps that judge or log.

    A narrow model stands in, with a backlog that holds as many passes as it would for ``size``.
    """
    narrow = narrowed(size)
    most = backlog.MOST_VALUES * narrow.rows * narrow.length // (size.rows * size.length)
    with patch.object(backlog, "MOST_VALUES", most):
        bare = per_step(path, narrow, steps=2)[-1, 0]
        # Any 100 steps after the first 100 are alike: Checks makes one thorough review in them.
        added = per_step(path, narrow, quiet(), first=100, steps=100)[:, 0] - bare
    return np.delete(added, WAITING).mean(), round(added[WAITING].sum() / 2)


@cache
def host_seconds(size):
    """Return the time that a period's two steps that judge or log add on this machine, on a stand-in."""
    marks, narrow = [], narrowed(size)
    with tempfile.TemporaryDirectory() as directory:
        note = LambdaCallback(on_train_batch_start=lambda *_: marks.append(perf_counter()))
        make_trainer(directory, [note, quiet()], limit_val_batches=0).fit(Training(narrow), narrow.batches(601))
    seconds = np.median(np.diff(marks[100:]).reshape(5, 100), 0)
    return (seconds[WAITING] - np.median(seconds)).sum() / 2


def bytes_per_measure():
    """Return the bytes that histograms and signals move for each token in each block."""
    added = []
    for size in (short := Size(blocks=12, width=32, rows=1, length=8), replace(short, length=16)):
        added.append((per_step("triton", size, quiet(probe=False)) - per_step("triton", size))[:, 1].mean())
    return (added[1] - added[0]) / (short.length * short.blocks)


def estimate(model, path, per_measure):
    size, tokens = model.size, model.size.rows * model.size.length
    step = tokens * 6 * (model.parameters + size.blocks * size.width * size.length) / FLOPS
    per_token = size.blocks * (size.width * bytes_per_state(path, model.states)[0] + per_measure)
    # Once in 100 steps, Checks has a batch scored and its gradient read twice.
    scored = {"graph": 3 / 100, "logits": 1, "head": 2 / HEAD_PERIOD, "log_probs": 0}[model.losses]
    moved = tokens * (per_token + scored * size.words * bytes_per_logit(path))
    if model.losses == "log_probs":
        moved += tokens * size.width * 40  # for log Z: the final norm, and a product with a row of the head
    head = 2 * tokens * size.width * size.words / FLOPS / HEAD_PERIOD if model.losses == "head" else 0
    moved += (
        4 * model.parameters / model.ranks * (2 + 1 / 5)
    )  # gradients and weights, and weights again on every fifth step
    ordinary, waiting = launches(path, size)
    shares = np.array([moved / BANDWIDTH + head, ordinary * LAUNCH, waiting * HOST_LAUNCH / PERIOD]) / step
    cells = [f"{step * 1000:.0f} ms", f"{ordinary:.0f}", f"{waiting:,}", *(f"{share:.2%}" for share in shares)]
    stalled = shares[:2].sum() + host_seconds(size) / PERIOD / step
    return " | ".join([*cells, f"{1 + shares.sum():.3f}", f"{host_seconds(size) * 1000:.0f} ms", f"{1 + stalled:.3f}"])


def main():
    images.draw = lambda subject: None
    print("| path | per bf16 state value | per float32 one | per bf16 logit | launches per block |")
    for path in ("triton", "torch"):
        (half, per_block), (single, _) = (bytes_per_state(path, kind) for kind in (torch.bfloat16, torch.float32))
        print(f"| {path} | {half:.1f} | {single:.1f} | {bytes_per_logit(path):.1f} | {per_block} |")
    per_measure = bytes_per_measure()
    print(f"\nhistograms and signals: {per_measure:.0f} bytes per token and block")
    print(
        f"GPT-2 small on padded rows, Triton: {launches('triton', replace(GPT2, padded=True))[0]:.0f} launches a step"
    )
    print("\n| model | step | launches a step | waiting steps | bytes and head | launches | waiting | ratio |", end="")
    print(" the host's time for waiting steps | ratio with that |")
    for name, model in MODELS.items():
        print(f"| {name} | {estimate(model, 'triton', per_measure)} |", flush=True)
    print(f"| GPT-2 small, on the torch path | {estimate(MODELS['GPT-2 small'], 'torch', per_measure)} |")


if __name__ == "__main__":
    main()
