"""Corrupt a weight during training, and compare the run with and without `Rewind`.

python examples/rewind.py --logdir runs/rewind   # also draws runs/rewind/rewind.png
"""

import argparse

import lightning as L
import numpy as np
from hand_written_gpt import GPT, loaders
from lightning.pytorch.loggers import TensorBoardLogger
from matplotlib.figure import Figure

from lightning_hstats import HStats, Rewind, read_run


class CorruptWeight(L.Callback):
    """Simulates a flipped bit in a weight."""

    def __init__(self, step: int) -> None:
        self.step = step

    def on_train_batch_start(self, trainer: L.Trainer, model: GPT, *_: object) -> None:
        if trainer.global_step == self.step:
            model.blocks[1].mlp[3].weight.data[0, 0] = 1e4


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--steps", type=int, default=400)
parser.add_argument("--logdir", default="runs/rewind")
args = parser.parse_args()

axes = Figure(figsize=(6.4, 3.2), dpi=160, layout="constrained").subplots()
for name, recovery, colour in (("left alone", None, "tab:red"), ("with Rewind", Rewind(every_n_steps=25), "tab:blue")):
    L.seed_everything(0)
    trainer = L.Trainer(
        max_steps=args.steps,
        val_check_interval=args.steps,
        check_val_every_n_epoch=None,
        logger=TensorBoardLogger(args.logdir, name=name.replace(" ", "_").lower()),
        enable_checkpointing=False,
        callbacks=[CorruptWeight(args.steps * 2 // 5), HStats(recovery=recovery)],
    )
    trainer.fit(GPT(), *loaders(batch_size=8))

    run = read_run(trainer.logger.log_dir)
    losses = np.concatenate([signals.per_step["loss"] for signals in run.signals])
    axes.plot(losses, color=colour, lw=0.8, label=f"{name}: held-out loss {trainer.callback_metrics['val_loss']:.2f}")
    for rewind in run.rewinds:
        axes.axvspan(rewind.to_step, rewind.step, color="tab:green", alpha=0.2, lw=0, label="steps that were undone")

axes.set(xlabel="step", ylabel="training loss (nats)")
axes.legend(frameon=False)
axes.figure.savefig(f"{args.logdir}/rewind.png")
