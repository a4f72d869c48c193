"""A custom monitor: the kurtosis of each block's hidden states, which rises when a few channels become outliers.

python examples/kurtosis_per_block.py --logdir runs/kurtosis
tensorboard --logdir runs/kurtosis
"""

import argparse

import lightning as L
from hand_written_gpt import GPT, loaders
from torch import Tensor

from lightning_hstats import HStats, Monitor, Signal, SpikeAlerts


class Kurtosis(Monitor):
    """Declares a signal. HStats merges its values over ranks, stores and plots them, and checks them for anomalies."""

    signals = (Signal("kurtosis", per="block", merge="mean", bad="high", least_change=1.5),)

    def measure_block(self, states: Tensor) -> dict[str, Tensor]:  # [batch, time, width] -> [batch, time]
        centred = states - states.mean(-1, keepdim=True)
        return {"kurtosis": centred.pow(4).mean(-1) / centred.pow(2).mean(-1).square()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--logdir", default="runs/kurtosis")
    args = parser.parse_args()

    L.seed_everything(0)
    callback = HStats([Kurtosis(), SpikeAlerts()], log_dir=args.logdir)
    trainer = L.Trainer(max_steps=args.steps, logger=False, enable_checkpointing=False, callbacks=[callback])
    trainer.fit(GPT(), loaders()[0])


if __name__ == "__main__":
    main()
