"""The demo's run."""

import logging
import math
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from lightning_hstats.callback import HStats
from lightning_hstats.demo.corpus import Windows, WordTokenizer, load_corpus
from lightning_hstats.demo.gpt import GPT
from lightning_hstats.monitors.checks import Checks
from lightning_hstats.monitors.spike_alerts import SpikeAlerts
from lightning_hstats.records.alerts import Alert
from lightning_hstats.records.findings import Finding

_BATCH, _CONTEXT = 16, 64
_ARMED = 120  # a step by which SpikeAlerts surely has its baselines


@dataclass(frozen=True)
class Fault:
    """For one step, the output of one block's MLP is multiplied by ``gain``."""

    step: int
    gain: float
    block: int = 3

    @classmethod
    def for_run(cls, steps: int) -> "Fault":
        """A short run has no baseline to tell a spike from, but a NaN alerts from the first step on."""
        step = steps * 3 // 5
        return cls(max(step, _ARMED), 20.0) if steps > _ARMED + 10 else cls(step, math.nan)

    def __str__(self) -> str:
        what = "NaN, and that update is skipped" if math.isnan(self.gain) else f"{self.gain:g} times its usual output"
        return f"at step {self.step} only, the MLP of block {self.block} gives {what}"


class DemoModel(LightningModule):
    def __init__(self, tokenizer: WordTokenizer, steps: int, fault: Fault) -> None:
        super().__init__()
        self.tokenizer, self.steps, self.fault = tokenizer, steps, fault
        self.gpt = GPT(len(tokenizer.tokens), _CONTEXT, width=96, depth=6, heads=4)

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor | None:
        faulty: Any = self.gpt.blocks[self.fault.block]
        faulty.gain = self.fault.gain if batch_idx == self.fault.step else 1.0
        loss = self._loss(batch)
        faulty.gain = 1.0
        if not loss.isfinite():
            return None
        self.log("loss/train", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: tuple[Tensor, Tensor]) -> None:
        self.log("loss/val", self._loss(batch), prog_bar=True)

    def configure_optimizers(self) -> Any:
        trained = [parameter for name, parameter in self.gpt.named_parameters() if not name.startswith("norm.")]
        optimizer = torch.optim.AdamW(trained, lr=2e-3, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
        warm_up = max(min(50, self.steps // 5), 1)
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min((step + 1) / warm_up, 0.55 + 0.45 * math.cos(math.pi * step / self.steps))
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def _loss(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        ids, targets = batch
        return cross_entropy(self.gpt(ids).flatten(0, 1), targets.flatten())


def train(steps: int, logdir: str) -> None:
    """Train, and say what was found of the fault and the mistake."""
    torch.manual_seed(0)
    training, validation = load_corpus()
    tokenizer = WordTokenizer(training + validation, size=1024)
    fault = Fault.for_run(steps)
    model = DemoModel(tokenizer, steps, fault)
    size = sum(parameter.numel() for parameter in model.parameters())
    print(f"Training a GPT of {size / 1e6:.1f}M parameters on Python's documentation for {steps:,} steps.")
    print(f"Planted fault: {fault}.")
    print("Planted mistake: the final norm is left out of the optimizer. HStats must find both by itself.", flush=True)

    # Lightning's notes on hardware, data workers and the skipped update would bury the few lines that matter here.
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.WARNING)
    for note in (".*does not have many workers", ".*`training_step` returned `None`", ".*LeafSpec", "GPU available"):
        warnings.filterwarnings("ignore", note)

    alerts: list[Alert] = []
    findings: list[Finding] = []
    every = min(max(steps // 10, 1), 50)
    monitors = [SpikeAlerts(on_alert=alerts.append), Checks(on_finding=findings.append)]
    trainer = Trainer(
        accelerator="cpu",
        max_epochs=1,
        val_check_interval=min(2 * every, steps),
        num_sanity_val_steps=0,
        gradient_clip_val=1.0,
        log_every_n_steps=min(every, 10),
        logger=TensorBoardLogger(logdir, name="", default_hp_metric=False),
        callbacks=[HStats(extra=monitors, every_n_steps=every), TQDMProgressBar()],
        enable_checkpointing=False,
        enable_model_summary=False,
    )
    trainer.fit(
        model,
        DataLoader(Windows(tokenizer.encode(training), _CONTEXT, steps * _BATCH), _BATCH),
        DataLoader(Windows(tokenizer.encode(validation), _CONTEXT, every * _BATCH), 2 * _BATCH),
    )
    print(f"Findings: {', '.join(finding.title for finding in findings) or 'none'}.")
    print(_verdict(fault, alerts))


def _verdict(fault: Fault, alerts: list[Alert]) -> str:
    found = next((alert for alert in alerts if abs(alert.step - fault.step) <= 2), None)
    others = [f"{alert.kind} at step {alert.step}" for alert in alerts if alert is not found]
    verdict = f"No alert found the fault of step {fault.step}."
    if found:
        verdict = f"An alert found the planted fault: {found.kind} at step {found.step}, in block {found.layer}."
    return f"{verdict} Other alerts: {', '.join(others) or 'none'}."
