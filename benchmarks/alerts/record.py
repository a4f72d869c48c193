"""Trains the benchmark's runs under `SpikeAlerts`, once: their recorded signals are replayed from then on."""

import logging
import shutil
import tempfile
from pathlib import Path

import torch
from torch.nn.parallel import DistributedDataParallel

from benchmarks.alerts.runs import HEALTHY, SLOW, SUDDEN, Run, Training, batches
from lightning_hstats import Recorder, SpikeAlerts, Stability
from lightning_hstats.outputs import images

TRACES = Path(__file__).parent.parent / "traces"
# Of the healthy runs, and of the faulted runs.
SEEDS = {"tune": ((0,), (0, 1)), "report": ((40,), (40, 41))}
_MODELS = {
    "router_collapse": ("gpt_experts",),
    "rate_ramp": ("gpt", "llama", "gpt_qk_norm"),
    "divergence": ("gpt", "llama", "gpt_qk_norm"),
    "hot_start": ("llama", "gpt_qk_norm"),
    "bad_rank": ("gpt",),  # two processes start slowly
    "short_warmup": ("gpt", "llama", "gpt_experts", "gpt_block_drop"),
}


def runs(split: str, *, pretrained: bool = False) -> list[Run]:
    healthy, faulted = SEEDS[split]
    chosen = [
        Run(scenario, model, seed)
        for scenarios, seeds in ((SUDDEN | SLOW, faulted), (HEALTHY, healthy))
        for seed in seeds
        for scenario in scenarios
        for model in _MODELS.get(scenario, ("gpt", "llama"))
    ]
    return [*chosen, Run("fine_tune", "distilgpt2", healthy[0])] if pretrained else chosen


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
    images.draw = lambda subject: None
    logging.getLogger("lightning.pytorch.hstats").setLevel(logging.ERROR)
    training = Training(run, rank)
    model = training.model
    if run.ranks > 1:
        torch.distributed.init_process_group("gloo", f"file://{scratch}/store", rank=rank, world_size=run.ranks)
        model = DistributedDataParallel(model)
    recorder = Recorder(model, [Stability(), SpikeAlerts()], log_dir=f"{scratch}/log")
    for step, batch in enumerate(batches(run, rank)):
        if step == run.onset and "resume" in run.scenario:
            state = recorder.state_dict()
            recorder.close()
            recorder = Recorder(model, [Stability(), SpikeAlerts()], log_dir=f"{scratch}/log", state=state)
        training.prepare(step, batch)
        recorder.start_batch(batch, epoch=0, batch_idx=step)
        loss = training.loss(model, batch)
        loss.backward()
        recorder.before_update(training.optimizer)
        training.update()
        recorder.end_batch(loss)
    recorder.close()
    if run.ranks > 1:
        torch.distributed.destroy_process_group()
