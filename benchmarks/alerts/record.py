"""Trains the benchmark's runs under `SpikeAlerts`, once: their recorded signals are replayed from then on."""

import logging
import shutil
import tempfile
from pathlib import Path

import torch
from torch.nn.parallel import DistributedDataParallel

from benchmarks.alerts.runs import HEALTHY, SLOW, SUDDEN, Run, Training, batches
from lightning_hstats import Recorder, SpikeAlerts
from lightning_hstats.outputs import stills

TRACES = Path(__file__).parent.parent / "traces"
# Of the healthy runs, the faulted runs and the fine-tune.
SEEDS = {"tune": ((0, 10, 11), (0, 1, 10, 11, 12), 0), "report": ((20, 21), (20, 21, 22), 10)}


def runs(split: str) -> list[Run]:
    healthy, faulted, fine_tune = SEEDS[split]
    return [
        *(
            Run(scenario, model, seed)
            for scenarios, seeds in ((SUDDEN + SLOW, faulted), (HEALTHY, healthy))
            for seed in seeds
            for scenario in scenarios
            for model in ("gpt", "llama")
            if (scenario, model) != ("bad_rank", "llama") or seed % 10 == 0  # two processes start slowly
        ),
        Run("fine_tune", "distilgpt2", fine_tune),
    ]


def record(run: Run) -> None:
    if (TRACES / run.name).exists():
        return
    with tempfile.TemporaryDirectory() as scratch:
        if run.ranks == 1:
            _train(0, run, scratch)
        else:
            torch.multiprocessing.spawn(_train, (run, scratch), nprocs=run.ranks)
        TRACES.mkdir(exist_ok=True)
        shutil.move(f"{scratch}/log", TRACES / run.name)


def _train(rank: int, run: Run, scratch: str) -> None:
    torch.set_num_threads(1)
    stills.draw = lambda subject: None
    logging.getLogger("lightning.pytorch.hstats").setLevel(logging.ERROR)
    training = Training(run, rank)
    model = training.model
    if run.ranks > 1:
        torch.distributed.init_process_group("gloo", f"file://{scratch}/store", rank=rank, world_size=run.ranks)
        model = DistributedDataParallel(model)
    with Recorder(model, [SpikeAlerts()], log_dir=f"{scratch}/log") as recorder:
        for step, batch in enumerate(batches(run, rank)):
            training.prepare(step, batch)
            recorder.start_batch(batch, epoch=0, batch_idx=step)
            loss = training.loss(model, batch)
            loss.backward()
            recorder.before_update(training.optimizer)
            training.update()
            recorder.end_batch(loss)
    if run.ranks > 1:
        torch.distributed.destroy_process_group()
