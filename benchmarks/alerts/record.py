"""Trains the benchmark's runs under `SpikeAlerts`, once: their recorded signals are replayed from then on."""

import logging
import shutil
import tempfile
from pathlib import Path

import torch
from torch.nn.parallel import DistributedDataParallel

from benchmarks.alerts.runs import HEALTHY, HELD_OUT, SLOW, SUDDEN, Run, Training, batches
from lightning_hstats import Recorder, SpikeAlerts, Stability
from lightning_hstats.outputs import images

TRACES = Path(__file__).parent.parent / "traces"
SEEDS = {"tune": 0, "report": 40}
HELD_OUT_MODEL = "neox"  # attention and MLP side by side; no rule was tuned on it
_MODELS = {
    "router_collapse": ("gpt_experts",),
    "rate_ramp": ("gpt", "llama", "gpt_qk_norm"),
    "divergence": ("gpt", "llama", "gpt_qk_norm"),
    "hot_start": ("llama", "gpt_qk_norm"),
    "bad_rank": ("gpt",),  # two processes start slowly
    "short_warmup": ("gpt", "llama", "gpt_experts", "gpt_block_drop"),
}


def runs(split: str, *, pretrained: bool = False, short: bool = False) -> dict[str, list[Run]]:
    """The runs of a split, by how they relate to those that the rules were tuned on."""
    seed, known = SEEDS[split], [*SUDDEN, *SLOW, *HEALTHY]
    usual = [Run(scenario, model, seed) for scenario in known for model in _MODELS.get(scenario, ("gpt", "llama"))]
    if short:  # each healthy scenario on one of the two models, in turn
        left_out = {(scenario, ("gpt", "llama")[index % 2]) for index, scenario in enumerate(HEALTHY)}
        usual = [run for run in usual if (run.scenario, run.model) not in left_out]
    if pretrained:
        usual.append(Run("fine_tune", "distilgpt2", seed))
    if split == "tune":
        return {"tuned on": usual}
    return {
        "other seeds": usual,
        "another architecture": [Run(each, HELD_OUT_MODEL, seed) for each in known if each != "router_collapse"],
        "other kinds of fault": [Run(each, model, seed) for each in HELD_OUT for model in ("gpt", "llama", "neox")],
    }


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
