"""What a host says about a run, and the monitors' context that is made from it before any batch."""

import os
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_hstats.distributed import Ranks, collective_device
from lightning_hstats.health.signals.weights import Weights
from lightning_hstats.kernels.choice import Kernels
from lightning_hstats.model.discovery.description import CONTEXT_PARALLELISM, PIPELINE_PARALLELISM, Description
from lightning_hstats.model.discovery.layers import Layers
from lightning_hstats.model.discovery.parameters import held_by
from lightning_hstats.model.discovery.parts import find_parts
from lightning_hstats.model.discovery.pipeline import with_other_stages
from lightning_hstats.model.discovery.special_ids import find_special_ids
from lightning_hstats.model.discovery.tree import past_data_parallel, unwrapped
from lightning_hstats.model.discovery.vocabulary import Vocabulary, tokenizer_of
from lightning_hstats.model.probe.probe import Probe
from lightning_hstats.monitors.base import Context, Monitor
from lightning_hstats.monitors.spike_alerts import SpikeAlerts
from lightning_hstats.outputs.console import inform
from lightning_hstats.outputs.teller import Teller
from lightning_hstats.recorder.settings import Settings, first_of
from lightning_hstats.records.base import Origin


@dataclass(frozen=True, kw_only=True)
class RunInfo:
    """What a trainer, or a plain loop, knows about the run."""

    log_dir: str | os.PathLike[str]
    is_kept: bool = True  # False if `log_dir` is temporary
    loggers: Sequence[Any] = ()
    hyperparameters: Callable[[], Mapping[str, Any]] = dict  # rank 0 calls it, and a failure is only a warning
    held_out: Any = None  # a batch of validation data, for the default probe
    saved: dict[str, Any] = field(default_factory=dict)  # our state, on a resume
    checkpoint: str | os.PathLike[str] | None = None  # where `saved` is from, if the host knows
    stage: str = "fit"  # or "validate" or "test"
    inspects: bool = False  # the model was not trained here, so evaluation batches feed all monitors
    step: int | None = None  # how many updates the weights hold; by default, as `saved` says
    device: torch.device | None = None
    optimizers: Sequence[Optimizer] = ()
    saved_tensors: Callable[[], list[torch.Tensor] | None] | None = None  # those that the trainer would save now
    divides_sequences: bool = False  # among the ranks, as context parallelism does
    own_loop: bool = False  # the user wrote the loop, and may count steps in another way
    alone: bool = False  # other ranks take no part
    dry_run: bool = False  # as under `fast_dev_run`: everything is due on every step
    callbacks: Sequence[Any] = ()  # the trainer's others, whose copies of the model go back with it

    @property
    def first_step(self) -> int:
        return int(self.saved.get("step", 0)) if self.step is None else self.step


def make_context(module: nn.Module, monitors: Sequence[Monitor], settings: Settings, info: RunInfo) -> Context:
    """Find the model's parts, and agree with the other ranks on the run's identity."""
    root = past_data_parallel(module)
    parts = find_parts(root, settings.options, set(held_by(info.optimizers)))
    device = info.device or parts.compute_device()
    ranks = Ranks(collective_device(device), alone=info.alone)
    parts = with_other_stages(parts, ranks)
    divided_by = PIPELINE_PARALLELISM if parts.stages > 1 else CONTEXT_PARALLELISM if info.divides_sequences else None
    identity = (info.saved.get("run_id", uuid.uuid4().hex[:12]), uuid.uuid4().hex[:8], os.fspath(info.log_dir))
    run_id, branch, directory = ranks.elect(identity) or identity
    origin = Origin(run_id=run_id, branch=branch, name=settings.name or "")
    saved_order = [block for block, _call in info.saved.get("layers") or ()]
    vocabulary = Vocabulary(tokenizer_of(settings.options.tokenizer, unwrapped(root)), parts.vocab_size)
    alerts = first_of(monitors, SpikeAlerts)
    return Context(
        origin=origin,
        model=parts,
        weights=Weights(parts, ranks.size),
        device=torch.device("cpu") if device.type == "mps" else device,  # MPS has no float64
        ranks=ranks,
        kernels=Kernels(),
        vocabulary=vocabulary,
        special_ids=find_special_ids(parts, vocabulary, settings.options),
        directory=directory,
        is_kept=info.is_kept,
        say=inform,
        teller=Teller(directory, origin, alerts.notifier if alerts else None, share_text=settings.share_text),
        signals=tuple(signal for monitor in monitors for signal in monitor.signals),
        inspecting=info.inspects,
        resumed="monitors" in info.saved,
        description=Description(layers=Layers.of(len(parts.blocks), saved_order), divided_by=divided_by),
        probe=Probe(),
        optimizers=list(info.optimizers),
        saved_tensors=info.saved_tensors,
        may_stop=settings.recovery is not None or bool(alerts and alerts.stop_on),
        checkpoints=[(step, path) for step, path in info.saved.get("checkpoints", [])],
    )
