"""What a host says about a run, and the monitors' context that is made from it before any batch."""

import os
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_hstats.distributed import Ranks, collective_device
from lightning_hstats.health.recovery.settings import Rewind
from lightning_hstats.model.discovery.batches import BatchReader
from lightning_hstats.model.discovery.description import Description
from lightning_hstats.model.discovery.layers import Layers
from lightning_hstats.model.discovery.options import Options
from lightning_hstats.model.discovery.parts import find_parts
from lightning_hstats.model.discovery.tree import past_data_parallel, unwrapped
from lightning_hstats.model.discovery.vocabulary import Vocabulary, tokenizer_of
from lightning_hstats.model.probe.probe import Probe
from lightning_hstats.monitors.base import Context, Monitor, name_of
from lightning_hstats.outputs.console import say
from lightning_hstats.records.base import Origin, Start


@dataclass(frozen=True, kw_only=True)
class Host:
    """What a trainer, or a plain loop, knows about the run."""

    log_dir: str | os.PathLike[str]
    is_kept: bool = True  # False if `log_dir` is temporary
    name: str = ""
    loggers: Sequence[Any] = ()
    saved: dict[str, Any] = field(default_factory=dict)  # our state, on a resume
    stage: str = "fit"  # or "validate" or "test"
    inspects: bool = False  # there is no training, so evaluation batches feed all monitors
    strict: bool = True  # a listed monitor that cannot run is an error
    step: int | None = None  # how many updates the weights hold; by default, as `saved` says
    device: torch.device | None = None
    optimizers: Sequence[Optimizer] = ()
    alone: bool = False  # other ranks take no part
    rehearsal: bool = False  # everything is due on every step
    recovery: Rewind | None = None
    callbacks: Sequence[Any] = ()  # the trainer's others, whose copies of the model go back with it

    @property
    def first_step(self) -> int:
        return int(self.saved.get("step", 0)) if self.step is None else self.step


def make_context(module: nn.Module, monitors: Sequence[Monitor], options: Options, host: Host) -> Context:
    """Find the model's parts, and agree with the other ranks on the run's identity."""
    root = past_data_parallel(module)
    optimised = {id(p) for optimizer in host.optimizers for group in optimizer.param_groups for p in group["params"]}
    parts = find_parts(root, options, optimised)
    device = host.device or parts.compute_device()
    ranks = Ranks(collective_device(device), alone=host.alone)
    identity = (host.saved.get("run_id", uuid.uuid4().hex[:12]), uuid.uuid4().hex[:8], os.fspath(host.log_dir))
    run_id, branch, directory = ranks.elect(identity) or identity
    usual = tuple((block, call) for block, call in host.saved.get("layers") or ())
    return Context(
        origin=Origin(run_id=run_id, branch=branch, name=host.name),
        model=parts,
        device=torch.device("cpu") if device.type == "mps" else device,  # MPS has no float64
        ranks=ranks,
        vocabulary=Vocabulary(tokenizer_of(options.tokenizer, unwrapped(root)), parts.vocab_size),
        directory=directory,
        is_kept=host.is_kept,
        say=say,
        signals=tuple(signal for monitor in monitors for signal in monitor.signals),
        inspecting=host.inspects,
        resumed="monitors" in host.saved,
        description=Description(layers=Layers.of(len(parts.blocks), [block for block, _ in usual])),
        probe=Probe(),
        optimizers=list(host.optimizers),
        checkpoints=[(step, path) for step, path in host.saved.get("checkpoints", [])],
    )


def make_reader(context: Context, options: Options) -> BatchReader:
    parts, vocabulary = context.model, context.vocabulary
    embedding = unwrapped(parts.modules[parts.embedding]) if parts.embedding else None
    pad_ids = (options.pad_id, vocabulary.special("pad"), getattr(embedding, "padding_idx", None))
    return BatchReader(options, next((each for each in pad_ids if each is not None), None), vocabulary.special("eos"))


def start_record(context: Context, monitors: Sequence[Monitor], host: Host) -> Start:
    return Start(
        step=host.first_step,
        parent=host.saved.get("branch"),
        time=time.time(),
        stage=host.stage,
        blocks=context.blocks,
        parameters=sum(parameter.numel() for parameter in context.model.root.parameters()),
        ranks=context.ranks.size,
        monitors=tuple(map(name_of, monitors)),
    )
